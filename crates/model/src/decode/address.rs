//! Addresses and ranges, read as leniently as the API once stored them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::check::Quoted;

/// Leading zeros are decimal, and an IPv4-mapped address is IPv4.
pub(super) fn ip(text: &str) -> Result<IpAddr, String> {
    as_written(text).map(|address| address.to_canonical()).ok_or_else(|| {
        format!("{} is not an IP address; write one such as 10.0.0.1 or fd00::1", Quoted(text))
    })
}

/// A ClusterIP or a load balancer's address. Translating a loopback one would capture the node's
/// own traffic.
pub(super) fn virtual_ip(text: &str) -> Result<IpAddr, String> {
    match ip(text)? {
        address if address.is_unspecified() => Err(special(address, "the unspecified")),
        address if address.is_loopback() => Err(special(address, "a loopback")),
        address if is_link_local_multicast(address) => {
            Err(special(address, "a link-local multicast"))
        }
        address => Ok(address),
    }
}

/// An endpoint's address or an external IP, under the API's own rule for them.
pub(super) fn routable_ip(text: &str) -> Result<IpAddr, String> {
    let address = virtual_ip(text)?;
    let link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    if link_local { Err(special(address, "a link-local")) } else { Ok(address) }
}

/// Space around it is dropped, and host bits are cleared.
pub(super) fn range(text: &str) -> Result<IpNet, String> {
    let parse = || {
        let (address, length) = text.trim().split_once('/')?;
        let (address, length) = (as_written(address)?, decimal(length)?);
        match address.to_canonical() {
            mapped @ IpAddr::V4(_) if address.is_ipv6() && length >= 96 => {
                IpNet::new(mapped, length - 96).ok()
            }
            _ => IpNet::new(address, length).ok(),
        }
    };
    parse().map(|range| range.trunc()).ok_or_else(|| {
        format!("{} is not a CIDR; write one such as 10.0.0.0/8 or fd00::/64", Quoted(text))
    })
}

fn special(address: IpAddr, what: &str) -> String {
    format!("{address} is {what} address; use one that other machines can reach")
}

fn is_link_local_multicast(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => matches!(address.octets(), [224, 0, 0, _]),
        IpAddr::V6(address) => address.segments()[0] & 0xff0f == 0xff02,
    }
}

fn as_written(text: &str) -> Option<IpAddr> {
    if let Some(address) = v4(text) {
        return Some(address.into());
    }
    text.parse().ok().or_else(|| padded_v6(text)).map(IpAddr::V6)
}

fn v4(text: &str) -> Option<Ipv4Addr> {
    let mut parts = text.split('.');
    let mut octet = || decimal(parts.next()?);
    let address = Ipv4Addr::new(octet()?, octet()?, octet()?, octet()?);
    parts.next().is_none().then_some(address)
}

/// An IPv6 address with more leading zeros than the standard parser takes.
fn padded_v6(text: &str) -> Option<Ipv6Addr> {
    let groups = text.split(':').map(|group| match v4(group) {
        Some(tail) => tail.to_string(),
        None if group.starts_with('0') => {
            let digits = group.trim_start_matches('0');
            if digits.is_empty() { "0" } else { digits }.to_owned()
        }
        None => group.to_owned(),
    });
    groups.take(10).collect::<Vec<_>>().join(":").parse().ok()
}

/// Unlike `str::parse`, this refuses a sign.
fn decimal(digits: &str) -> Option<u8> {
    if digits.starts_with('+') { None } else { digits.parse().ok() }
}

#[cfg(test)]
mod tests;
