use super::*;

fn shown(value: Result<impl ToString, String>) -> Option<String> {
    value.ok().map(|value| value.to_string())
}

#[test]
fn addresses_are_read_leniently_and_made_canonical() {
    for (written, canonical) in [
        ("010.000.0.09", "10.0.0.9"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
        ("::FFFF:010.0.0.1", "10.0.0.1"),
        ("FD00:0:0::0001", "fd00::1"),
        ("fd00::00001", "fd00::1"),
    ] {
        assert_eq!(shown(ip(written)).as_deref(), Some(canonical), "{written}");
    }
    for bad in ["", "1.2.3", "1.2.3.4.5", "1.2.3.256", "+1.2.3.4", "0x1.2.3.4", "fe80::1%eth0"] {
        assert_eq!(shown(ip(bad)), None, "{bad}");
    }
}

#[test]
fn ranges_lose_their_space_and_host_bits() {
    for (written, canonical) in [
        (" 010.1.2.3/08\t", "10.0.0.0/8"),
        ("0.0.0.0/0", "0.0.0.0/0"),
        ("::ffff:10.1.2.3/112", "10.1.0.0/16"),
        ("fd00::1/64", "fd00::/64"),
    ] {
        assert_eq!(shown(range(written)).as_deref(), Some(canonical), "{written}");
    }
    for bad in ["", "10.0.0.1", "10.0.0.0/", "10.0.0.0/33", "10.0.0.0/+8", "::/129", "::/256"] {
        assert_eq!(shown(range(bad)), None, "{bad}");
    }
}

#[test]
fn special_addresses_are_refused_where_they_would_do_harm() {
    for (address, is_virtual, is_routable) in [
        ("0.0.0.0", false, false),
        ("::", false, false),
        ("::ffff:127.0.0.2", false, false),
        ("::1", false, false),
        ("224.0.0.5", false, false),
        ("ff02::1", false, false),
        ("169.254.20.10", true, false),
        ("fe80::1", true, false),
        ("192.0.2.1", true, true),
    ] {
        let found = (virtual_ip(address).is_ok(), routable_ip(address).is_ok());
        assert_eq!(found, (is_virtual, is_routable), "{address}");
    }
}
