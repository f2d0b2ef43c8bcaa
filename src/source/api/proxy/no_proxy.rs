//! The hosts that are reached without the environment's proxy.

use std::net::IpAddr;

use ipnet::IpNet;

/// Whether `host` is on loopback or in `list`, the value of `NO_PROXY`. A malformed entry covers
/// nothing. No name is resolved, so a CIDR covers only a server that is given by its address.
pub(super) fn covers(list: &str, host: &str, port: u16) -> bool {
    let (list, host) = (list.to_ascii_lowercase(), host.to_ascii_lowercase());
    let ip = parse_ip(&host);
    let is_covered_by = |entry: &str| {
        if let Ok(network) = entry.parse::<IpNet>() {
            return ip.is_some_and(|ip| network.contains(&ip));
        }
        let (entry_host, entry_port) = split_port(entry);
        let is_same_host = match ip {
            Some(ip) => parse_ip(entry_host) == Some(ip),
            None => is_in_domain(&host, entry_host),
        };
        entry == "*" || is_same_host && (entry_port.is_empty() || entry_port.parse() == Ok(port))
    };
    host == "localhost"
        || ip.is_some_and(|ip| ip.is_loopback())
        || list.split(',').map(str::trim).any(is_covered_by)
}

fn parse_ip(host: &str) -> Option<IpAddr> {
    let bare = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(host);
    bare.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

fn split_port(entry: &str) -> (&str, &str) {
    entry.rsplit_once(':').filter(|_| parse_ip(entry).is_none()).unwrap_or((entry, ""))
}

/// `example.com` covers itself and its subdomains; `.example.com` and `*.example.com` only those.
fn is_in_domain(host: &str, entry: &str) -> bool {
    let subdomains_of = entry.strip_prefix("*.").or_else(|| entry.strip_prefix('.'));
    let domain = subdomains_of.unwrap_or(entry);
    let is_subdomain = host.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.'));
    !entry.is_empty() && (is_subdomain || host == entry)
}
