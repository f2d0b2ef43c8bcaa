//! The syntax of single values. An error gives the cause and the remedy; the caller adds the flag.
//!
//! An empty value is accepted wherever kube-proxy accepts one, as templates often produce them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;
use sluice_model::{Family, InterfaceName, MarkBit, Name, NodePortAddresses, PerFamily};

use crate::{LogFormat, Mode};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Invalid {
    #[error("not a boolean; write true or false")]
    Boolean,
    #[error("not a whole number from 0 to {}", i32::MAX)]
    Count,
    #[error("{0:?} is not a CIDR; write an address and a prefix length, as in 10.244.0.0/16")]
    Cidr(String),
    #[error("{0} has no prefix length; write {range} for that address alone", range = IpNet::from(*.0))]
    BareAddress(IpAddr),
    #[error("{0} and {1} are both {family}; give one range for each family", family = Family::of_range(.0))]
    SameFamily(IpNet, IpNet),
    #[error("{0:?} is unknown; write primary, all, localhost or a CIDR such as 192.168.0.0/24")]
    NodePortEntry(String),
    #[error("not an IP address with an optional port; write 0.0.0.0:10256, [::]:10256 or off")]
    ListenAddress,
    #[error(
        "port 0 would be a random port, which no client could find; give another port, or write off"
    )]
    PortZero,
    #[error("not an IP address; write one such as 192.168.0.7, without a port")]
    Ip,
    #[error("not a server's address; write one such as https://192.168.0.1:6443")]
    Server,
    #[error("not a bit of the packet mark; write a number from 0 to 31")]
    MarkBit,
    #[error("not a whole number from -1000 to 1000")]
    OomScore,
    #[error("not an interface's name; write 1 to 15 plain characters, without a wildcard")]
    Interface,
    #[error("unknown; write one of {0}")]
    Choice(String),
}

/// `None` if the value is empty.
pub(crate) type OrEmpty<T> = Option<T>;

pub(crate) fn or_empty<T>(
    parse: fn(&str) -> Result<T, Invalid>,
) -> impl Fn(&str) -> Result<OrEmpty<T>, Invalid> + Clone {
    move |text| Some(text.trim()).filter(|text| !text.is_empty()).map(parse).transpose()
}

fn choice<T: Copy>(text: &str, all: &[T], name: fn(T) -> &'static str) -> Result<T, Invalid> {
    let found = all.iter().copied().find(|&it| name(it).eq_ignore_ascii_case(text));
    found.ok_or_else(|| Invalid::Choice(Vec::from_iter(all.iter().copied().map(name)).join(", ")))
}

pub(crate) fn mode(text: &str) -> Result<Mode, Invalid> {
    choice(text, &Mode::ALL, Mode::name)
}

pub(crate) fn log_format(text: &str) -> Result<LogFormat, Invalid> {
    choice(text, &[LogFormat::Text, LogFormat::Json], LogFormat::name)
}

/// [`sluice_model::PodDetection`] without its argument.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DetectLocal {
    ClusterCidr,
    NodeCidr,
    BridgeInterface,
    InterfaceNamePrefix,
}

impl DetectLocal {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::ClusterCidr => "ClusterCIDR",
            Self::NodeCidr => "NodeCIDR",
            Self::BridgeInterface => "BridgeInterface",
            Self::InterfaceNamePrefix => "InterfaceNamePrefix",
        }
    }
}

pub(crate) fn detect_local(text: &str) -> Result<DetectLocal, Invalid> {
    use DetectLocal::*;
    choice(text, &[ClusterCidr, NodeCidr, BridgeInterface, InterfaceNamePrefix], DetectLocal::name)
}

pub(crate) fn ip(text: &str) -> Result<IpAddr, Invalid> {
    text.parse().map(|ip: IpAddr| ip.to_canonical()).map_err(|_| Invalid::Ip)
}

pub(crate) fn server(text: &str) -> Result<http::Uri, Invalid> {
    let url = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let is_web = |url: &http::Uri| matches!(url.scheme_str(), Some("http" | "https"));
    url.parse().ok().filter(is_web).ok_or(Invalid::Server)
}

pub(crate) fn service_name(text: &str) -> Result<Name, &'static str> {
    let is_label = |part: &str| {
        let legal = |it: u8| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-';
        (1..=63).contains(&part.len()) && part.bytes().all(legal)
    };
    let parts =
        text.split_once('/').filter(|(namespace, name)| is_label(namespace) && is_label(name));
    let (namespace, name) = parts.ok_or("give NAMESPACE/SERVICE, as in kube-system/sluice")?;
    Ok(Name::new(namespace, name))
}

pub(crate) fn mark_bit(text: &str) -> Result<MarkBit, Invalid> {
    text.parse().ok().and_then(MarkBit::new).ok_or(Invalid::MarkBit)
}

pub(crate) fn oom_score(text: &str) -> Result<i16, Invalid> {
    text.parse().ok().filter(|score| (-1000..=1000).contains(score)).ok_or(Invalid::OomScore)
}

pub(crate) fn interface(text: &str) -> Result<InterfaceName, Invalid> {
    InterfaceName::new(text).ok_or(Invalid::Interface)
}

/// The spellings of Go's `strconv.ParseBool`.
pub(crate) fn boolean(text: &str) -> Result<bool, Invalid> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err(Invalid::Boolean),
    }
}

/// A number that fits the `int32` of kube-proxy and of the kernel's settings.
pub(crate) fn count(text: &str) -> Result<u32, Invalid> {
    text.parse::<i32>().ok().and_then(|count| count.try_into().ok()).ok_or(Invalid::Count)
}

pub(crate) type ClusterCidrs = PerFamily<Option<IpNet>>;

pub(crate) fn cluster_cidrs(text: &str) -> Result<ClusterCidrs, Invalid> {
    let mut ranges = ClusterCidrs::default();
    for item in items(text) {
        let range = cidr(item)?;
        if let Some(earlier) = ranges[Family::of_range(&range)].replace(range) {
            return Err(Invalid::SameFamily(earlier, range));
        }
    }
    Ok(ranges)
}

/// One use of `--nodeport-addresses`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NodePortEntries(Vec<NodePortEntry>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum NodePortEntry {
    Primary,
    All,
    Localhost,
    Range(IpNet),
}

pub(crate) fn nodeport_entries(text: &str) -> Result<NodePortEntries, Invalid> {
    let entry = |item| match item {
        "primary" => Ok(NodePortEntry::Primary),
        "all" => Ok(NodePortEntry::All),
        "localhost" => Ok(NodePortEntry::Localhost),
        _ => cidr(item).map(NodePortEntry::Range).map_err(|error| match error {
            Invalid::Cidr(item) => Invalid::NodePortEntry(item),
            other => other,
        }),
    };
    items(text).map(entry).collect::<Result<_, _>>().map(NodePortEntries)
}

impl NodePortEntries {
    /// What the lists add up to; `None` if they hold no entry.
    pub(crate) fn sum(lists: &[Self]) -> Option<NodePortAddresses> {
        let mut sum = NodePortAddresses::default();
        for entry in lists.iter().flat_map(|list| &list.0) {
            match *entry {
                NodePortEntry::Primary => sum.primary = true,
                NodePortEntry::All => sum.all = true,
                NodePortEntry::Localhost => sum.localhost = true,
                NodePortEntry::Range(range) => sum.ranges.push(range),
            }
        }
        (sum != NodePortAddresses::default()).then_some(sum)
    }
}

/// Where a server listens. What is left out comes from that server's default.
#[derive(Clone, Copy, Debug, PartialEq, Default)]
pub(crate) enum ListenAddress {
    #[default]
    Default,
    Off,
    Ip(IpAddr),
    Full(SocketAddr),
}

pub(crate) fn listen_address(text: &str) -> Result<ListenAddress, Invalid> {
    let text = text.trim();
    let unbracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    if let Ok(ip) = unbracketed.unwrap_or(text).parse() {
        return Ok(ListenAddress::Ip(ip));
    }
    let address = match (text, text.strip_prefix(':')) {
        ("", _) => return Ok(ListenAddress::Default),
        ("off", _) => return Ok(ListenAddress::Off),
        (_, Some(port)) => port.parse().ok().map(|port| (Ipv4Addr::UNSPECIFIED, port).into()),
        (_, None) => text.parse::<SocketAddr>().ok(),
    };
    match address {
        None => Err(Invalid::ListenAddress),
        Some(address) if address.port() == 0 => Err(Invalid::PortZero),
        Some(address) => Ok(ListenAddress::Full(address)),
    }
}

impl ListenAddress {
    /// A `default` with port 0 turns off a server that is given no port.
    pub(crate) fn resolve(self, default: SocketAddr) -> Option<SocketAddr> {
        match self {
            Self::Off => None,
            Self::Default | Self::Ip(_) if default.port() == 0 => None,
            Self::Default => Some(default),
            Self::Ip(ip) => Some((ip, default.port()).into()),
            Self::Full(address) => Some(address),
        }
    }
}

pub(crate) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

pub(crate) fn cidr(text: &str) -> Result<IpNet, Invalid> {
    match (text.parse::<IpNet>(), text.parse()) {
        (Ok(range), _) => Ok(range.trunc()),
        (_, Ok(address)) => Err(Invalid::BareAddress(address)),
        _ => Err(Invalid::Cidr(text.to_owned())),
    }
}
