//! Lists, events and statuses, in JSON and in protobuf.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::protobuf::{self, Resource, field, header};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// An object in both encodings.
#[derive(Debug)]
pub(super) struct Object {
    pub(super) json: String,
    protobuf: Vec<u8>,
    resource: &'static Resource,
}

impl Object {
    pub(super) fn new(resource: &str, object: &Value) -> Self {
        let resource = protobuf::resource(resource).expect("a kind that the stub knows");
        Self { json: object.to_string(), protobuf: resource.encode(object), resource }
    }

    pub(super) fn status(code: u16) -> Self {
        let status = json!({"status": "Failure", "message": "a fault of the stub", "code": code});
        Self::new("statuses", &status)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Encoding {
    Json,
    Protobuf,
}

impl Encoding {
    pub(super) fn accepted(accept: &str) -> Self {
        if accept.starts_with(PROTOBUF) { Self::Protobuf } else { Self::Json }
    }

    pub(super) fn content_type(self, is_watch: bool) -> String {
        match self {
            Self::Json => "application/json".into(),
            Self::Protobuf if is_watch => format!("{PROTOBUF};stream=watch"),
            Self::Protobuf => PROTOBUF.into(),
        }
    }

    pub(super) fn size(self, object: &Object) -> usize {
        match self {
            Self::Json => object.json.len(),
            Self::Protobuf => object.protobuf.len(),
        }
    }

    pub(super) fn object(self, object: &Object) -> Vec<u8> {
        match self {
            Self::Json => object.json.clone().into(),
            Self::Protobuf => {
                let start = object.resource.envelope("", object.protobuf.len());
                [&start, &object.protobuf, protobuf::ENVELOPE_END].concat()
            }
        }
    }

    pub(super) fn event(self, r#type: &str, object: &Object) -> Vec<u8> {
        match self {
            Self::Json => format!("{{\"type\":\"{type}\",\"object\":{}}}\n", object.json).into(),
            Self::Protobuf => {
                let object = field(2, &field(1, &self.object(object)));
                let event = [field(1, r#type.as_bytes()), object].concat();
                [&(event.len() as u32).to_be_bytes()[..], &event].concat()
            }
        }
    }

    pub(super) fn list_start<'a>(
        self,
        resource: &Resource,
        version: u64,
        token: &str,
        items: impl Iterator<Item = &'a Object>,
    ) -> Vec<u8> {
        let version = version.to_string();
        match self {
            Self::Json => {
                let metadata = json!({"resourceVersion": version, "continue": token});
                format!(r#"{{"metadata":{metadata},"items":["#).into()
            }
            Self::Protobuf => {
                let metadata = [field(2, version.as_bytes()), field(3, token.as_bytes())];
                let metadata = field(1, &metadata.concat());
                let sizes = items.map(|it| it.protobuf.len());
                let items: usize = sizes.map(|size| header(2, size).len() + size).sum();
                [resource.envelope("List", metadata.len() + items), metadata].concat()
            }
        }
    }

    pub(super) fn write_item(
        self,
        index: usize,
        item: &Object,
        out: &mut impl Write,
    ) -> io::Result<()> {
        match self {
            Self::Json => write!(out, "{}{}", if index == 0 { "" } else { "," }, item.json),
            Self::Protobuf => {
                out.write_all(&header(2, item.protobuf.len()))?;
                out.write_all(&item.protobuf)
            }
        }
    }

    pub(super) fn list_end(self) -> &'static [u8] {
        match self {
            Self::Json => b"]}\n",
            Self::Protobuf => protobuf::ENVELOPE_END,
        }
    }
}
