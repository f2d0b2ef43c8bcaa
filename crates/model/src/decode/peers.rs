//! The slices of the Service that selects sluice's own pods.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;

use super::check::{Check, Fault};
use super::metadata::Metadata;
use super::slice::RawSlice;
use super::{Raw, Schema, StreamError, WatchEvent, event, item, object};
use crate::{Kind, Update};

/// The name of a node, and the address of the sluice pod on it. If an endpoint names no node, its
/// address stands for the name.
pub type Peer = (Arc<str>, IpAddr);

/// Reads each slice, headless or not, as its [`Peer`]s. Conditions play no part, because a sluice
/// that is not ready has rules all the same.
#[derive(Clone, Copy, Debug)]
pub struct PeerSlices;

impl Schema for PeerSlices {
    type Object = Vec<Peer>;

    fn kind(self) -> Kind {
        Kind::EndpointSlice
    }

    fn json_item<'a>(
        self,
        bytes: &'a [u8],
        node_name: &str,
    ) -> Result<(Update<Vec<Peer>>, &'a [u8]), StreamError> {
        item::<RawSlice, _>(bytes, node_name)
    }

    fn json_event(
        self,
        line: &[u8],
        node_name: &str,
    ) -> Result<WatchEvent<Vec<Peer>>, StreamError> {
        event::<RawSlice, _>(line, node_name)
    }

    fn protobuf_object(self, bytes: Bytes, node_name: &str) -> (Update<Vec<Peer>>, Option<String>) {
        object::<RawSlice, _>(bytes, node_name)
    }
}

impl Raw<Vec<Peer>> for RawSlice {
    const KIND: Kind = Kind::EndpointSlice;

    fn metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }

    fn validate(&self, _: &Metadata, _: &mut Check<'_>) -> Result<Option<Vec<Peer>>, Fault> {
        let peers = self.addresses().filter_map(|(address, node)| {
            let address: IpAddr = address.parse().ok()?;
            Some((node.map_or_else(|| address.to_string().into(), Arc::from), address))
        });
        Ok(Some(peers.collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Content;

    #[test]
    fn a_headless_slice_gives_each_node_and_address_whatever_the_conditions() {
        let list = br#"{"metadata":{"name":"s","labels":{"service.kubernetes.io/headless":""}},
            "endpoints":[{"addresses":["10.0.0.1"],"nodeName":"a","conditions":{"ready":false}},
                {"addresses":["fd00::2"]},{"addresses":["a.example"]},{"addresses":[]}]}]"#;
        let peers = [("a", "10.0.0.1"), ("fd00::2", "fd00::2")];
        let peers = peers.map(|(node, address)| (node.into(), address.parse().unwrap()));
        assert_eq!(
            PeerSlices.json_item(list, "a").unwrap().0.content,
            Content::Present(peers.into())
        );
    }
}
