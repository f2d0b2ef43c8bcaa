//! Interfaces, addresses and routes of one namespace, over rtnetlink.

use std::{
    net::IpAddr,
    os::fd::{AsFd, AsRawFd},
};

use futures_util::TryStreamExt;
use ipnet::IpNet;
use netlink_packet_route::{
    address::AddressHeaderFlags,
    link::{InfoData, InfoVeth},
    route::{RouteScope, RouteType},
};
use rtnetlink::{Handle, LinkBridge, LinkUnspec, LinkVeth, RouteMessageBuilder};

use crate::{Netns, runtime::runtime};

#[derive(Clone, Debug)]
pub(crate) struct Links(Handle);

impl Links {
    pub(crate) fn open(netns: &Netns) -> Self {
        // Started from here, so that the runtime's threads do not inherit the namespace.
        let runtime = runtime();
        let (connection, handle, _) = netns.run(|| {
            let _context = runtime.enter();
            rtnetlink::new_connection().expect("open a routing socket")
        });
        runtime.spawn(connection);
        Self(handle)
    }

    pub(crate) fn add_bridge(&self, name: &str) {
        // Without one of its own a bridge takes its ports' lowest address, so a new port could make
        // the neighbours' caches wrong.
        let address = vec![2, 0, 0, 0, 0, 1];
        let bridge = LinkBridge::new(name).address(address).mcast_snooping(false).up().build();
        finish("add a bridge", self.0.link().add(bridge).execute());
    }

    /// Adds a veth pair whose other end is `eth0` in `peer`.
    pub(crate) fn add_veth(&self, name: &str, peer: &Netns) {
        let peer = LinkUnspec::new_with_name("eth0").setns_by_fd(peer.as_fd().as_raw_fd()).build();
        let veth = LinkVeth::new(name, "eth0").set_info_data(InfoData::Veth(InfoVeth::Peer(peer)));
        finish("add a veth pair", self.0.link().add(veth.build()).execute());
    }

    pub(crate) fn join_bridge(&self, name: &str, bridge: &str) {
        let link = LinkUnspec::new_with_name(name).controller(self.index(bridge));
        finish("join a bridge", self.0.link().set(link.build()).execute());
    }

    pub(crate) fn set_up(&self, name: &str) {
        let link = LinkUnspec::new_with_name(name).up();
        finish("set a link up", self.0.link().set(link.build()).execute());
    }

    pub(crate) fn delete(&self, name: &str) {
        finish("delete a link", self.0.link().del(self.index(name)).execute());
    }

    pub(crate) fn add_address(&self, link: &str, address: IpNet) {
        let mut add = self.0.address().add(self.index(link), address.addr(), address.prefix_len());
        add.message_mut().header.flags |= AddressHeaderFlags::Nodad;
        finish("add an address", add.replace().execute());
    }

    pub(crate) fn remove_address(&self, link: &str, address: IpNet) {
        let mut add = self.0.address().add(self.index(link), address.addr(), address.prefix_len());
        finish("remove an address", self.0.address().del(add.message_mut().clone()).execute());
    }

    /// Adds or replaces a route. A gateway is taken to be on the link, whatever its address.
    pub(crate) fn route(&self, to: IpNet, link: &str, gateway: Option<IpAddr>) {
        let route = route_to(to).output_interface(self.index(link));
        let route = match gateway {
            Some(gateway) => route.gateway(gateway).expect("a gateway of the family").onlink(),
            None => route.scope(RouteScope::Link),
        };
        finish("add a route", self.0.route().add(route.build()).replace().execute());
    }

    /// Makes every address of `net` local.
    pub(crate) fn own(&self, net: IpNet) {
        const LOCAL_TABLE: u32 = 255;
        let route = route_to(net)
            .output_interface(self.index("lo"))
            .kind(RouteType::Local)
            .scope(RouteScope::Host);
        let route = route.table_id(LOCAL_TABLE).build();
        finish("add a local route", self.0.route().add(route).execute());
    }

    /// Drops packets for `net`, with no ICMP error.
    pub(crate) fn discard(&self, net: IpNet) {
        let route = route_to(net).kind(RouteType::BlackHole);
        finish("add a black hole", self.0.route().add(route.build()).execute());
    }

    fn index(&self, name: &str) -> u32 {
        let mut links = self.0.link().get().match_name(name.to_owned()).execute();
        finish("find a link", links.try_next()).expect("the link exists").header.index
    }
}

fn route_to(net: IpNet) -> RouteMessageBuilder<IpAddr> {
    let route = RouteMessageBuilder::<IpAddr>::new();
    route.destination_prefix(net.network(), net.prefix_len()).expect("a valid prefix")
}

#[track_caller]
fn finish<T>(what: &str, request: impl Future<Output = Result<T, rtnetlink::Error>>) -> T {
    match runtime().block_on(request) {
        Ok(reply) => reply,
        Err(error) => panic!("cannot {what}: {error}"),
    }
}
