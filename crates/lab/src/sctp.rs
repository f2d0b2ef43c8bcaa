//! The first two packets of an SCTP association (RFC 9260), on raw sockets.
//!
//! Many kernels track and translate SCTP but have no SCTP sockets. An INIT and its INIT ACK are
//! enough to show where an association goes.

use std::{
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::AsFd,
    time::Instant,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Protocol, Socket, Type};

use crate::{Answer, Family, Outcome, outcome::ignore_local_drop};

const INIT: u8 = 1;
const INIT_ACK: u8 = 2;
const STATE_COOKIE: u16 = 7;
const TAG: [u8; 4] = *b"slce";
const COMMON_HEADER: usize = 12;
const INIT_CHUNK: usize = 20;
const PARAMETER_HEADER: usize = 4;

/// A raw socket that gets every SCTP packet for `local`, whatever its port.
pub(crate) fn socket(local: IpAddr) -> io::Result<Socket> {
    raw_socket(local, Protocol::SCTP)
}

fn raw_socket(local: IpAddr, protocol: Protocol) -> io::Result<Socket> {
    let address = SocketAddr::new(local, 0);
    let socket = Socket::new(Domain::for_address(address), Type::RAW, Some(protocol))?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Raw sockets deliver the IP header for IPv4 only.
pub(crate) fn after_ip_header(family: Family, packet: &[u8]) -> &[u8] {
    let words = packet.first().map_or(0, |byte| usize::from(byte & 0xf));
    packet.get(family.pick(words * 4, 0)..).unwrap_or_default()
}

/// Sends an INIT and waits for its INIT ACK, or for an ICMP error that quotes it.
pub(crate) fn probe(from: SocketAddr, to: SocketAddr, deadline: Instant) -> io::Result<Outcome> {
    let family = Family::of(to.ip());
    let sctp = UdpSocket::from(socket(from.ip())?);
    // The kernel reports an error to every raw socket with the same addresses, whatever the port,
    // so parallel probes must read the ICMP message themselves.
    let icmp = raw_socket(from.ip(), family.pick(Protocol::ICMPV4, Protocol::ICMPV6))?;
    let icmp = UdpSocket::from(icmp);
    let init = packet([from.port(), to.port()], [0; 4], INIT, &[]);
    ignore_local_drop(sctp.send_to(&init, (to.ip(), 0)))?;

    let mut buffer = [0; 512];
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let mut sockets = [&sctp, &icmp].map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN));
        if poll(&mut sockets, PollTimeout::try_from(left).map_err(io::Error::other)?)? == 0 {
            return Ok(Outcome::Silent);
        }
        if sockets[0].any() == Some(true) {
            let (length, sender) = sctp.recv_from(&mut buffer)?;
            let reply = after_ip_header(family, &buffer[..length]);
            if sender.ip() == to.ip()
                && ports(reply) == Some([to.port(), from.port()])
                && let Some(cookie) = cookie(reply)
            {
                return Answer::parse(cookie).map(Outcome::Answered);
            }
        } else {
            let length = icmp.recv(&mut buffer)?;
            let quoted = refused_packet(family, after_ip_header(family, &buffer[..length]));
            if quoted.and_then(ports) == Some([from.port(), to.port()]) {
                return Ok(Outcome::Refused);
            }
        }
    }
}

/// The INIT ACK for `init`, if that is an intact INIT for `port`.
pub(crate) fn acknowledge(init: &[u8], port: u16, cookie: &[u8]) -> Option<Vec<u8>> {
    let [source, destination] = ports(init)?;
    let tag = chunk(init, INIT)?[4..8].try_into().ok()?;
    let length = (PARAMETER_HEADER + cookie.len()) as u16;
    let parameter = [&STATE_COOKIE.to_be_bytes(), &length.to_be_bytes(), cookie].concat();
    (destination == port).then(|| packet([destination, source], tag, INIT_ACK, &parameter))
}

fn cookie(init_ack: &[u8]) -> Option<&[u8]> {
    chunk(init_ack, INIT_ACK)?.get(INIT_CHUNK + PARAMETER_HEADER..)
}

/// The SCTP packet that an ICMP "no such port" or "no such protocol" quotes.
fn refused_packet(family: Family, icmp: &[u8]) -> Option<&[u8]> {
    let (header, quoted) = icmp.split_at_checked(8)?;
    let (protocol, payload) = match (family, header[0], header[1]) {
        (Family::V4, 3, 2 | 3) => (quoted.get(9)?, after_ip_header(family, quoted)),
        (Family::V6, 1, 4) | (Family::V6, 4, 1) => (quoted.get(6)?, quoted.get(40..)?),
        _ => return None,
    };
    (Protocol::from(i32::from(*protocol)) == Protocol::SCTP).then_some(payload)
}

fn ports(packet: &[u8]) -> Option<[u16; 2]> {
    let &[a, b, c, d] = packet.first_chunk()?;
    Some([u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])])
}

/// The first chunk without its padding, if it is of this kind and the checksum is right.
fn chunk(packet: &[u8], kind: u8) -> Option<&[u8]> {
    let chunk = packet.get(COMMON_HEADER..).filter(|chunk| chunk.len() >= INIT_CHUNK)?;
    let length = usize::from(u16::from_be_bytes([chunk[2], chunk[3]]));
    let intact = chunk[0] == kind && length >= INIT_CHUNK && packet[8..12] == checksum(packet);
    chunk.get(..length).filter(|_| intact)
}

fn packet(ports: [u16; 2], verification_tag: [u8; 4], kind: u8, parameters: &[u8]) -> Vec<u8> {
    let (window, streams, first_sequence_number) = (65_535_u32, 1_u16, 1_u32);
    let mut packet = Vec::from_iter(ports.into_iter().flat_map(u16::to_be_bytes));
    packet.extend(verification_tag);
    packet.extend([0; 4]);
    packet.extend([kind, 0]);
    packet.extend(((INIT_CHUNK + parameters.len()) as u16).to_be_bytes());
    packet.extend(TAG);
    packet.extend(window.to_be_bytes());
    packet.extend([streams; 2].into_iter().flat_map(u16::to_be_bytes));
    packet.extend(first_sequence_number.to_be_bytes());
    packet.extend(parameters);
    packet.resize(packet.len().next_multiple_of(4), 0);
    let sum = checksum(&packet);
    packet[8..12].copy_from_slice(&sum);
    packet
}

fn checksum(packet: &[u8]) -> [u8; 4] {
    crc32c(&[&packet[..8], &[0; 4], &packet[COMMON_HEADER..]].concat()).to_le_bytes()
}

fn crc32c(bytes: &[u8]) -> u32 {
    const POLYNOMIAL: u32 = 0x82f6_3b78;
    !bytes.iter().fold(!0, |crc, &byte| {
        (0..8).fold(crc ^ u32::from(byte), |crc, _| (crc >> 1) ^ ((crc & 1) * POLYNOMIAL))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crc32c_gives_the_standard_check_value() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
    }

    #[test]
    fn only_an_intact_init_for_the_port_is_acknowledged() {
        let mut init = packet([1234, 80], [0; 4], INIT, &[]);
        let ack = acknowledge(&init, 80, b"hello").unwrap();
        assert_eq!((ports(&ack), cookie(&ack)), (Some([80, 1234]), Some(&b"hello"[..])));
        assert_eq!(acknowledge(&init, 81, b"hello"), None);
        init[0] ^= 1;
        assert_eq!(acknowledge(&init, 80, b"hello"), None);
    }
}
