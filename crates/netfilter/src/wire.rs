//! The framing of nfnetlink: messages, and the attributes in them. Numbers are big-endian.

use netlink_packet_core::{NLA_F_NESTED, NLM_F_REQUEST, NetlinkBuffer, NlaBuffer, NlasIterator};

use crate::Error;

const NETLINK_HEADER: usize = 16;
/// `struct nfgenmsg`: family, version and resource id.
const NETFILTER_HEADER: usize = 4;

/// Appends messages to one buffer.
#[derive(Debug, Default)]
pub(crate) struct Writer {
    pub(crate) bytes: Vec<u8>,
}

/// What precedes a message's attributes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Header {
    pub(crate) kind: u16,
    pub(crate) flags: u16,
    pub(crate) sequence: u32,
    pub(crate) family: u8,
    pub(crate) resource: u16,
}

impl Writer {
    pub(crate) fn message(&mut self, header: Header, attributes: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.bytes.extend([0; 4]);
        self.bytes.extend(header.kind.to_ne_bytes());
        self.bytes.extend((header.flags | NLM_F_REQUEST).to_ne_bytes());
        self.bytes.extend(header.sequence.to_ne_bytes());
        self.bytes.extend([0; 4]);
        self.bytes.extend([header.family, 0]);
        self.bytes.extend(header.resource.to_be_bytes());
        attributes(self);
        self.close_message(start);
    }

    /// Sets the length of the message at `start` so that it extends to the end of the buffer.
    pub(crate) fn close_message(&mut self, start: usize) {
        let length =
            u32::try_from(self.bytes.len() - start).expect("a message holds a few attributes");
        self.bytes[start..start + 4].copy_from_slice(&length.to_ne_bytes());
    }

    pub(crate) fn add_flags(&mut self, message: usize, flags: u16) {
        for (byte, flag) in self.bytes[message + 6..].iter_mut().zip(flags.to_ne_bytes()) {
            *byte |= flag;
        }
    }

    pub(crate) fn nest(&mut self, kind: u16, attributes: impl FnOnce(&mut Self)) {
        self.attribute(kind | NLA_F_NESTED, attributes);
    }

    pub(crate) fn raw(&mut self, kind: u16, value: &[u8]) {
        self.attribute(kind, |out| out.bytes.extend_from_slice(value));
    }

    pub(crate) fn text(&mut self, kind: u16, value: &str) {
        self.attribute(kind, |out| {
            out.bytes.extend_from_slice(value.as_bytes());
            out.bytes.push(0);
        });
    }

    pub(crate) fn number(&mut self, kind: u16, value: u32) {
        self.raw(kind, &value.to_be_bytes());
    }

    fn attribute(&mut self, kind: u16, value: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.bytes.extend([0; 2]);
        self.bytes.extend(kind.to_ne_bytes());
        value(self);
        self.close_attribute(start);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }

    /// Sets the length of the attribute at `start` so that it extends to the end of the buffer.
    pub(crate) fn close_attribute(&mut self, start: usize) {
        let length =
            u16::try_from(self.bytes.len() - start).expect("long lists are split by the caller");
        self.bytes[start..start + 2].copy_from_slice(&length.to_ne_bytes());
    }
}

/// One message, borrowed from a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Message<'a> {
    pub(crate) kind: u16,
    pub(crate) flags: u16,
    pub(crate) sequence: u32,
    pub(crate) payload: &'a [u8],
}

impl<'a> Message<'a> {
    pub(crate) fn attributes(&self) -> Attributes<'a> {
        Attributes(self.payload.get(NETFILTER_HEADER..).unwrap_or_default())
    }

    /// The code that an acknowledgement or the end of a dump starts with: 0, or minus an errno.
    pub(crate) fn code(&self) -> Result<i32, Error> {
        self.payload.first_chunk().map(|bytes| i32::from_ne_bytes(*bytes)).ok_or(Error::Malformed)
    }
}

/// The messages in a datagram.
pub(crate) fn messages(mut rest: &[u8]) -> impl Iterator<Item = Result<Message<'_>, Error>> {
    std::iter::from_fn(move || {
        let bytes = std::mem::take(&mut rest);
        (!bytes.is_empty()).then(|| {
            let header = NetlinkBuffer::new(bytes)?;
            let length = header.length() as usize;
            let payload = bytes.get(NETLINK_HEADER..length).ok_or(Error::Malformed)?;
            rest = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
            let (kind, flags, sequence) =
                (header.message_type(), header.flags(), header.sequence_number());
            Ok(Message { kind, flags, sequence, payload })
        })
    })
}

/// A sequence of attributes. If it is malformed, it reads as empty.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attributes<'a>(pub(crate) &'a [u8]);

impl<'a> Attributes<'a> {
    pub(crate) fn iter(self) -> impl Iterator<Item = NlaBuffer<'a>> {
        NlasIterator::new(self.0).into_iter().flatten()
    }

    pub(crate) fn raw(self, kind: u16) -> Option<&'a [u8]> {
        self.iter()
            .find(|attribute| attribute.kind_bare() == kind)
            .map(|attribute| attribute.value())
    }

    pub(crate) fn nested(self, kind: u16) -> Option<Self> {
        self.raw(kind).map(Self)
    }

    pub(crate) fn fixed<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.raw(kind)?.try_into().ok()
    }

    pub(crate) fn number(self, kind: u16) -> Option<u32> {
        Some(u32::from_be_bytes(self.raw(kind)?.try_into().ok()?))
    }

    pub(crate) fn text(self, kind: u16) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.raw(kind)?).ok()?.to_str().ok()
    }

    /// Whether `self`, which came from the kernel, has every attribute of `sent` with the same
    /// value.
    ///
    /// The kernel adds attributes of its own, more with each release, and leaves out some that are
    /// zero.
    pub(crate) fn includes(self, sent: Attributes<'_>) -> bool {
        sent.iter().all(|sent| match self.raw(sent.kind_bare()) {
            Some(found) if sent.is_nested() => Attributes(found).includes(Attributes(sent.value())),
            Some(found) => found == sent.value(),
            None => sent.value().iter().all(|&byte| byte == 0),
        })
    }
}
