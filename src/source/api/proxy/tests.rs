use super::*;

#[test]
fn no_proxy_covers_what_it_does_in_go() {
    for (list, host, is_covered) in [
        ("", "10.1.2.3", false),
        ("", "localhost", true),
        ("", "127.0.0.2", true),
        ("", "[::1]", true),
        ("a, *", "10.1.2.3", true),
        ("*", "api.example", true),
        (",/,:,[,:6443,10.0.0.0/33, 10.9.9.9/8 ", "10.1.2.3", true),
        (",/,:,[,:6443,", "api.example.", false),
        ("10.0.0.0/16", "10.1.2.3", false),
        ("10.0.0.0/8", "api.example", false),
        ("10.1.2.3", "10.1.2.3", true),
        ("10.1.2.3", "[::ffff:10.1.2.3]", true),
        ("10.1.2.3:6443", "10.1.2.3", true),
        ("10.1.2.3:443", "10.1.2.3", false),
        ("fd00::/8", "[fd00::1]", true),
        ("FD00:0::1", "[fd00::1]", true),
        ("[fd00::1]:6443", "[fd00::1]", true),
        ("[fd00::1]:443", "[fd00::1]", false),
        ("Example", "API.example", true),
        ("api.example", "api.example", true),
        ("ample", "api.example", false),
        (".example", "api.example", true),
        ("*.example:6443", "api.example", true),
        ("example:443", "api.example", false),
        (".api.example,*.api.example", "api.example", false),
    ] {
        assert_eq!(no_proxy::covers(list, host, 6443), is_covered, "{host} in {list:?}");
    }
}

#[test]
fn a_proxy_is_read_in_each_form() {
    for (url, address) in [
        ("h", Some("http://h:80/")),
        ("h:3128", Some("http://h:3128/")),
        ("HTTP://h:3128/", Some("http://h:3128/")),
        ("https://h", Some("https://h:443/")),
        ("socks5://[fd00::1]", Some("http://[fd00::1]:1080/")),
        (r"corp\user:p@ss@h:3128", Some("http://h:3128/")),
        ("ftp://h", None),
        ("http://", None),
        ("http://:3128", None),
        ("h:65536", None),
        ("user:password", None),
        ("h h", None),
    ] {
        let parsed = Proxy::parse(url, "").ok().map(|proxy| proxy.address.to_string());
        assert_eq!(parsed.as_deref(), address, "{url}");
    }
}

#[test]
fn the_variable_follows_the_scheme_and_upper_case_wins() {
    for (server, variables, setting) in [
        ("https://api", "HTTP_PROXY=h", None),
        ("http://api", "HTTPS_PROXY=h", None),
        ("http://api", "http_proxy=h", Some("http_proxy")),
        ("https://api", "https_proxy=h HTTPS_PROXY=h", Some("HTTPS_PROXY")),
        ("https://api", "https_proxy=h HTTPS_PROXY=", Some("https_proxy")),
        ("https://api", "HTTPS_PROXY=h no_proxy=api:443", None),
        ("https://api", "HTTPS_PROXY=h no_proxy=api NO_PROXY=other", Some("HTTPS_PROXY")),
    ] {
        let variable = |name: &str| {
            let value = |pair: &str| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned());
            variables.split(' ').find_map(value)
        };
        let proxy = Proxy::from_variables(&server.parse().unwrap(), variable);
        assert_eq!(proxy.map(|it| it.setting), setting, "{server} with {variables}");
    }
}
