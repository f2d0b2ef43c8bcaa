//! IPv4 packets that no ordinary socket would send, and a link that delays SYNs.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::libc::{ETH_P_IP, IPPROTO_RAW};
use sluice_lab::{DEADLINE, Host};
use socket2::{Domain, Socket, Type};

pub(super) const SYN: u8 = 0x02;
pub(super) const RST_ACK: u8 = 0x14;
/// The length of an IP header without options.
const IP: usize = 20;

pub(super) struct RawSocket(Socket);

impl RawSocket {
    pub(super) fn open(host: &Host) -> Self {
        let open = || Socket::new(Domain::IPV4, Type::RAW, Some(IPPROTO_RAW.into()));
        Self(host.netns().run(open).unwrap())
    }

    /// Every SYN has the sequence number 100, and every other segment acknowledges it.
    pub(super) fn send(&self, from: SocketAddr, to: SocketAddr, flags: u8) {
        let octets = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.octets(),
            IpAddr::V6(ip) => panic!("{ip} is not an IPv4 address"),
        };
        let (sequence, acknowledged) = if flags == SYN { (100_u32, 0_u32) } else { (0, 101) };
        let packet: [&[u8]; 8] = [
            &[0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0],
            &octets(from),
            &octets(to),
            &from.port().to_be_bytes(),
            &to.port().to_be_bytes(),
            &sequence.to_be_bytes(),
            &acknowledged.to_be_bytes(),
            &[0x50, flags, 0xff, 0xff, 0, 0, 0, 0],
        ];
        self.send_packet(packet.concat()).unwrap();
    }

    /// Sends a SYN to each of `targets`, from a source port of its own, at a steady rate.
    pub(super) fn send_syns(
        &self,
        from: IpAddr,
        targets: impl Iterator<Item = SocketAddr>,
        per_second: u32,
    ) {
        let began = Instant::now();
        for ((count, to), port) in (0..).zip(targets).zip((1024..u16::MAX).cycle()) {
            let due = Duration::from_secs(1) * count / per_second;
            thread::sleep(due.saturating_sub(began.elapsed()));
            self.send((from, port).into(), to, SYN);
        }
    }

    /// The kernel fills in the checksum of the IP header, but not that of TCP.
    fn send_packet(&self, mut packet: Vec<u8>) -> io::Result<usize> {
        packet[IP + 16..IP + 18].fill(0);
        let words = packet[12..].chunks(2).map(|it| usize::from(it[0]) << 8 | usize::from(it[1]));
        let sum = words.sum::<usize>() + 6 + packet.len() - IP;
        packet[IP + 16..IP + 18].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
        let to = Ipv4Addr::from_octets(packet[16..20].try_into().unwrap());
        self.0.send_to(&packet, &SocketAddr::from((to, 0)).into())
    }
}

/// Makes each SYN for `port` reach `pod` late. It ends when no packet has come for a while.
///
/// Not every kernel has netem. So a rule drops the SYN, and a copy is sent over the loopback later.
pub(super) fn delay_syns(pod: &Host, port: u16, delay: Duration) {
    const TTL: usize = 8;
    const COPY: u8 = 255;
    pod.nft(&format!(
        "table ip delay {{ chain in {{ type filter hook input priority 0; ip ttl != {COPY} tcp dport {port} tcp flags == syn drop; }}; }}"
    ));
    let protocol = i32::from((ETH_P_IP as u16).to_be());
    let open = || Socket::new(Domain::PACKET, Type::DGRAM, Some(protocol.into()));
    let (mut capture, raw) = (pod.netns().run(open).unwrap(), Arc::new(RawSocket::open(pod)));
    capture.set_read_timeout(Some(DEADLINE)).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 128];
        while let Ok(length) = capture.read(&mut buffer) {
            let is_syn = buffer[9] == 6 && buffer[IP + 13] == SYN;
            if is_syn && buffer[TTL] != COPY && buffer[IP + 2..IP + 4] == port.to_be_bytes() {
                buffer[TTL] = COPY;
                let (packet, raw) = (buffer[..length].to_vec(), raw.clone());
                thread::spawn(move || {
                    thread::sleep(delay);
                    // The lab may have gone meanwhile.
                    _ = raw.send_packet(packet);
                });
            }
        }
    });
}
