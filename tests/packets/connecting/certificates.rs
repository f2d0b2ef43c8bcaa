//! Certificates that Go accepts: X.509 version 1, P-521, and ECDSA with SHA-512.

use std::{fs, path::Path};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use sluice_lab::tool;

use super::Cases;

/// The name of a certificate that the server has, its curve, the curve of its CA, and the hash.
const SERVERS: [(&str, &str, &str, &str); 5] = [
    ("p521-sha512", "P-521", "P-521", "sha512"),
    ("p521-sha384", "P-256", "P-521", "sha384"),
    ("p521-sha256", "P-256", "P-521", "sha256"),
    ("p384-sha512", "P-256", "P-384", "sha512"),
    ("p256-sha512", "P-256", "P-256", "sha512"),
];

fn openssl(dir: &Path, arguments: &str) -> String {
    let output = tool("openssl").current_dir(dir).args(arguments.split_whitespace()).output();
    let output = output.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "openssl {arguments}: {text}");
    text
}

/// Writes `FILE.crt` and `FILE.key`.
fn issue(dir: &Path, file: &str, curve: &str, options: &str) {
    let key = format!("-newkey ec -pkeyopt ec_paramgen_curve:{curve} -nodes -keyout {file}.key");
    openssl(dir, &format!("req -x509 -config /dev/null {key} -out {file}.crt {options}"));
}

/// Returns the flags with which the API server presents and accepts the certificates.
pub(super) fn issue_all(dir: &Path) -> &'static [&'static str] {
    let ca = |name| format!("-subj /CN={name} -addext basicConstraints=critical,CA:TRUE");
    let signed_by = |ca| format!("-CA {ca}.crt -CAkey {ca}.key");
    let mut flags = vec![format!("--client-ca-file={}/P-521.crt", dir.display())];
    for curve in ["P-256", "P-384", "P-521"] {
        issue(dir, curve, curve, &ca(curve));
        issue(dir, &format!("other-{curve}"), curve, &ca(curve));
    }
    for (name, curve, ca, hash) in SERVERS {
        let subject = format!("-subj /CN={name} -addext subjectAltName=DNS:{name}");
        issue(dir, name, curve, &format!("{subject} -{hash} {}", signed_by(ca)));
        flags.push(format!("--tls-sni-cert-key={0}/{name}.crt,{0}/{name}.key", dir.display()));
    }

    let client = format!("-subj /CN=system:kube-proxy {}", signed_by("P-521"));
    // Before OpenSSL 3.2, any certificate without extensions has version 1.
    let version_1 = if openssl(dir, "req -help").contains("-x509v1") { "-x509v1" } else { "" };
    issue(dir, "v1", "P-256", &format!("{client} {version_1}"));
    assert!(openssl(dir, "x509 -in v1.crt -noout -text").contains("Version: 1 "));
    issue(dir, "client", "P-521", &format!("{client} -addext extendedKeyUsage=clientAuth"));
    openssl(dir, "ec -in client.key -out client-sec1.key");
    Vec::from_iter(flags.into_iter().map(|flag| &*flag.leak())).leak()
}

pub(super) fn check(cases: &Cases) {
    check_clients(cases);
    check_servers(cases);
}

fn check_clients(cases: &Cases) {
    let data = |file| BASE64_STANDARD.encode(fs::read(cases.path(file)).unwrap());
    let inline =
        json!({"client-certificate-data": data("v1.crt"), "client-key-data": data("v1.key")});
    cases.connects("version 1, inline", cases.sluice(json!({}), inline));
    let files = |certificate, key| {
        cases.sluice(json!({}), json!({"client-certificate": certificate, "client-key": key}))
    };
    cases.connects("version 1", files("v1.crt", "v1.key"));
    cases.fails("version 1 with another key", files("v1.crt", "P-256.key"), "is not the key of");
    cases.fails("a key that is none", files("v1.crt", "v1.crt"), "no unencrypted private key");
    cases.connects("a client on P-521", files("client.crt", "client.key"));
    cases.connects("a client on P-521, in SEC1", files("client.crt", "client-sec1.key"));
    cases.fails("P-521 with another key", files("client.crt", "P-521.key"), "is not the key of");
}

fn check_servers(cases: &Cases) {
    let wrapped = json!({
        "tls-server-name": "p256-sha512",
        "certificate-authority": "",
        "certificate-authority-data": openssl(cases.dir.path(), "base64 -in P-256.crt"),
    });
    cases.connects("a CA in several lines of base64", cases.sluice(wrapped, cases.user()));
    for (name, _, ca, _) in SERVERS {
        let trusting = |file| {
            let cluster = json!({"tls-server-name": name, "certificate-authority": file});
            cases.sluice(cluster, cases.user())
        };
        cases.connects(name, trusting(format!("{ca}.crt")));
        // It has the name of the real CA, so only the signature tells them apart.
        let case = format!("{name} under another CA");
        cases.fails(&case, trusting(format!("other-{ca}.crt")), "BadSignature");
    }
}
