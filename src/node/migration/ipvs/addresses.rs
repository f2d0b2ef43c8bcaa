//! The Service addresses that the ipvs mode makes the node's own.
//!
//! While an address is on `kube-ipvs0`, the node connects to it from that same address. Each such
//! connection would hold the address, which could then never go. A local route keeps the address
//! the node's own as well, and gives new connections another source.

use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::{io, iter};

use anyhow::Context;
use netlink_packet_route::link::LinkMessage;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use nix::errno::Errno;
use nix::ifaddrs::getifaddrs;
use nix::libc;
use nix::net::if_::if_nametoindex;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::sys::{self, protocols::NETLINK_ROUTE};
use socket2::{Domain, Socket, Type};

pub(crate) const LINK: &str = "kube-ipvs0";
/// Marks the routes as ours. No routing daemon is known to use this number.
pub(crate) const PROTOCOL: u8 = 115;
/// Behind the kernel's route for an address on a link, so that the two can stand side by side.
const METRIC: u32 = 1024;
const LOOPBACK_INDEX: u32 = 1;
/// How far to look for an address that is not the node's own.
const MOST_NEIGHBOURS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(super) address: IpAddr,
    /// `None` if the node has no other route to the address, and could not connect without this one.
    pub(super) source: Option<IpAddr>,
}

pub(crate) fn has_link() -> nix::Result<bool> {
    Ok(link_index()?.is_some())
}

fn link_index() -> nix::Result<Option<u32>> {
    match if_nametoindex(LINK) {
        Err(Errno::ENODEV) => Ok(None),
        index => index.map(Some),
    }
}

/// The addresses on the link.
pub(crate) fn bound() -> nix::Result<HashSet<IpAddr>> {
    let on_link = getifaddrs()?.filter(|it| it.interface_name == LINK).filter_map(|it| it.address);
    let ips = on_link.filter_map(|it| match it.as_sockaddr_in() {
        Some(v4) => Some(IpAddr::V4(v4.ip())),
        None => Some(it.as_sockaddr_in6()?.ip()).filter(is_global).map(IpAddr::V6),
    });
    Ok(ips.collect())
}

fn is_global(ip: &std::net::Ipv6Addr) -> bool {
    !ip.is_unicast_link_local()
}

/// Adds a route for each address of the link, and then deletes the link. It can be repeated.
pub(super) fn replace_link() -> anyhow::Result<()> {
    let Some(index) = link_index()? else { return Ok(()) };
    let (netlink, addresses) = (Netlink::open()?, BTreeSet::from_iter(bound()?));
    // The kernel cannot be asked how it would reach an address of its own, so it is asked about
    // the next one up that is not.
    let mut source = None;
    for &address in addresses.iter().rev() {
        if !addresses.contains(&next(address)) {
            let above = iter::successors(Some(next(address)), |&it| Some(next(it)));
            let mut sources = above.take(MOST_NEIGHBOURS).map(|it| (it, source_for(it)));
            source = sources.find(|&(to, from)| from != Some(to)).and_then(|it| it.1);
            source.take_if(|it| addresses.contains(it));
        }
        let mut route = message(address);
        route.attributes.extend(source.map(|it| RouteAttribute::PrefSource(it.into())));
        let add = RouteNetlinkMessage::NewRoute(route);
        (netlink.change(add, NLM_F_CREATE | NLM_F_EXCL, Errno::EEXIST))
            .with_context(|| format!("cannot add a local route for {address}"))?;
    }
    let mut link = LinkMessage::default();
    link.header.index = index;
    (netlink.change(RouteNetlinkMessage::DelLink(link), 0, Errno::ENODEV))
        .with_context(|| format!("cannot delete {LINK}"))
}

fn next(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(ip) => IpAddr::V4(ip.to_bits().wrapping_add(1).into()),
        IpAddr::V6(ip) => IpAddr::V6(ip.to_bits().wrapping_add(1).into()),
    }
}

/// Connecting a UDP socket chooses its source, and sends nothing.
fn source_for(address: IpAddr) -> Option<IpAddr> {
    let to = SocketAddr::new(address, 9);
    let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None).ok()?;
    socket.set_broadcast(true).and_then(|()| socket.connect(&to.into())).ok()?;
    match socket.local_addr().ok()?.as_socket()?.ip() {
        IpAddr::V6(ip) if !is_global(&ip) => None,
        ip => Some(ip).filter(|it| !it.is_loopback()),
    }
}

/// The routes that have replaced the link.
pub(crate) fn routes() -> anyhow::Result<Vec<Route>> {
    let (netlink, mut routes) = (Netlink::open()?, Vec::new());
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        let mut filter = RouteMessage::default();
        filter.header.address_family = family;
        filter.header.protocol = RouteProtocol::Other(PROTOCOL);
        let read = |reply| match reply {
            RouteNetlinkMessage::NewRoute(it) if it.header.address_family == family => {
                routes.extend(read_route(&it));
            }
            _ => {}
        };
        (netlink.exchange(RouteNetlinkMessage::GetRoute(filter), NLM_F_DUMP, read))
            .context("cannot list the routes")?;
    }
    Ok(routes)
}

fn read_route(route: &RouteMessage) -> Option<Route> {
    let ip = |address: &RouteAddress| match *address {
        RouteAddress::Inet(ip) => Some(IpAddr::V4(ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::V6(ip)),
        _ => None,
    };
    let (mut address, mut source) = (None, None);
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Destination(it) => address = ip(it),
            RouteAttribute::PrefSource(it) => source = ip(it),
            _ => {}
        }
    }
    let RouteHeader { protocol, kind, table, .. } = route.header;
    let is_ours =
        u8::from(protocol) == PROTOCOL && (kind, table) == (RouteType::Local, libc::RT_TABLE_LOCAL);
    Some(Route { address: address.filter(|_| is_ours)?, source })
}

pub(super) fn delete_routes(addresses: impl IntoIterator<Item = IpAddr>) -> anyhow::Result<()> {
    let netlink = Netlink::open()?;
    addresses.into_iter().try_for_each(|address| {
        (netlink.change(RouteNetlinkMessage::DelRoute(message(address)), 0, Errno::ESRCH))
            .with_context(|| format!("cannot delete the local route for {address}"))
    })
}

pub(crate) fn delete_all_routes() -> anyhow::Result<()> {
    delete_routes(routes()?.iter().map(|it| it.address))
}

fn message(address: IpAddr) -> RouteMessage {
    let mut route = RouteMessage::default();
    (route.header.address_family, route.header.destination_prefix_length) = match address {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    route.header.table = libc::RT_TABLE_LOCAL;
    route.header.protocol = RouteProtocol::Other(PROTOCOL);
    route.header.scope = RouteScope::Host;
    route.header.kind = RouteType::Local;
    route.attributes = vec![
        RouteAttribute::Destination(address.into()),
        RouteAttribute::Oif(LOOPBACK_INDEX),
        RouteAttribute::Priority(METRIC),
    ];
    route
}

/// A blocking rtnetlink socket, like those to netfilter among which it is used.
struct Netlink(sys::Socket);

impl Netlink {
    fn open() -> io::Result<Self> {
        let mut socket = sys::Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        // With it the kernel filters a dump. Without it there is only more to read.
        _ = socket.set_netlink_get_strict_chk(true);
        Ok(Self(socket))
    }

    /// `if_done` is the error which says that the change has been made before.
    fn change(&self, request: RouteNetlinkMessage, flags: u16, if_done: Errno) -> io::Result<()> {
        match self.exchange(request, flags | NLM_F_ACK, drop) {
            Err(error) if error.raw_os_error() == Some(if_done as i32) => Ok(()),
            result => result,
        }
    }

    fn exchange(
        &self,
        request: RouteNetlinkMessage,
        flags: u16,
        mut each: impl FnMut(RouteNetlinkMessage),
    ) -> io::Result<()> {
        let mut request = NetlinkMessage::from(request);
        request.header.flags = flags | NLM_F_REQUEST;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                let reply = NetlinkMessage::<RouteNetlinkMessage>::deserialize(rest)
                    .map_err(io::Error::other)?;
                let length = (reply.header.length as usize).next_multiple_of(4);
                rest = rest.get(length..).unwrap_or_default();
                match reply.payload {
                    NetlinkPayload::InnerMessage(message) => each(message),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    _ => return Ok(()),
                }
            }
        }
    }
}
