use std::thread;

use super::*;

const YAML: &str = "\
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.1
  ports:
  - port: 80
";
const FIELDS: &str =
    r#""metadata": {"name": "web"}, "spec": {"clusterIP": "10.96.0.1", "ports": [{"port": 80}]}"#;

fn json() -> String {
    format!("{{\"apiVersion\": \"v1\", \"kind\": \"Service\",\n{FIELDS}}}\n")
}

/// A List as `kubectl get -o yaml` writes it.
fn list(items: &[&str]) -> String {
    let items = items.iter().map(|item| format!("- {}\n", item.trim_end().replace('\n', "\n  ")));
    format!("apiVersion: v1\nitems:\n{}kind: List\n", items.collect::<String>())
}

fn web() -> Update {
    decode_object(Kind::Service, json().as_bytes(), "node").update
}

#[test]
fn every_spelling_gives_the_same_service() {
    let defaults = "    protocol: TCP\n    targetPort: http\n  type: ClusterIP\nstatus: {}\n";
    let unrelated = "apiVersion: apps/v1\nkind: Deployment\nspec: {ports: 1.5}\n";
    let knative = "apiVersion: serving.knative.dev/v1\nkind: Service\nspec: 1\n";
    for text in [
        YAML.to_owned(),
        YAML.trim_end().to_owned(),
        YAML.replace('\n', "\r\n"),
        YAML.replace('\n', " # note\n"),
        YAML.replace("80", "0x50").replace("web", "'web'"),
        YAML.replace("80", "0120"),
        YAML.replace("80", "80.0"),
        YAML.replace("  name", "  labels: {1: a, 1: b, topology.kubernetes.io/zone: n}\n  name"),
        YAML.replace("- port: 80", "- <<: [{port: 80}, {port: 81}]"),
        format!("x: &p {{port: 80}}\n{}", YAML.replace("port: 80", "*p")),
        format!("x: &p {{port: 81}}\n{YAML}    <<: *p\n"),
        format!("\u{feff}{YAML}{defaults}"),
        format!("---\n# nothing\n---\n{YAML}...\n---\n---\nnull\n"),
        format!("{unrelated}---\n{YAML}---\n{knative}"),
        // Files that each had a BOM, joined by cat.
        format!("\u{feff}{unrelated}---\n\u{feff}{YAML}"),
        format!("\u{feff}{unrelated}\u{feff}---\n{YAML}"),
        list(&[unrelated, YAML]),
        list(&[&list(&[YAML])]),
        json(),
        format!("\u{feff}{}", json().replace('\n', "\r\n\t")),
        format!("[{}]", json()),
        format!("{{\"kind\": \"Pod\"}}\n{}", json()),
        format!("{}---\n{unrelated}", json()),
        format!(r#"{{"apiVersion": "v1", "kind": "ServiceList", "items": [{{{FIELDS}}}]}}"#),
        json().replace('"', ""),
    ] {
        let found = parse(text.as_bytes(), "node").unwrap_or_else(|it| panic!("{text}\n{it:?}"));
        assert_eq!(found, [web()], "{text}");
    }
}

#[test]
fn a_name_that_looks_like_a_fraction_or_a_short_boolean_stays_as_written() {
    for name in ["y", "n", "1e3", "1.10"] {
        let text =
            format!("# \u{e9}\napiVersion: v1\nkind: Node\nx: 0.5\nmetadata: {{name: {name}}}");
        assert_eq!(parse(text.as_bytes(), name).unwrap()[0].key.name.name(), name);
    }
}

#[test]
fn utf_16_is_read_in_either_byte_order() {
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<_> = format!("\u{feff}{YAML}").encode_utf16().flat_map(order).collect();
        assert_eq!(parse(&bytes, "node").unwrap(), [web()]);
    }
}

#[test]
fn a_file_may_hold_nothing() {
    for text in ["", "\u{feff}\n", "# none\n", "---\n---\n", "[]", &list(&[])] {
        assert_eq!(parse(text.as_bytes(), "node").unwrap(), [], "{text}");
    }
}

#[test]
fn a_broken_file_gives_the_line_and_the_cause() {
    let bad_port = YAML.replace("80", "http");
    let port_fault = "Service default/web: spec.ports[0].port cannot be read";
    let aliases = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}], ", n - 1));
    for (text, line, cause) in [
        (bad_port.clone(), 8, port_fault),
        (bad_port.replace('\n', "\r\n"), 8, port_fault),
        (format!("{YAML}---\n# note\n\n{bad_port}"), 19, port_fault),
        (list(&[YAML, &bad_port]), 18, port_fault),
        (format!("{}{}", json(), json().replace("80", "true")), 4, port_fault),
        (YAML.replace("10.96.0.1", "10.96.0"), 1, "spec.clusterIP: \"10.96.0\" is not an IP"),
        (YAML.replace("  name", "\tname"), 4, "correct the YAML"),
        (YAML.replace("web", "{{ .Name }}"), 4, "template"),
        (YAML.replace("web", "w\0b"), 4, "not text in UTF-8"),
        (YAML.replace("v1", "v2"), 1, "needs \"apiVersion: v1\""),
        (YAML.replace("Service", "service"), 1, "write \"kind: Service\""),
        (YAML.replace("Service", "Service."), 1, "the kind \"Service.\" is not valid"),
        (json().replace("Service", " Service "), 1, "the kind \" Service \" is not valid"),
        (format!("{YAML}{YAML}"), 9, "put --- between"),
        (list(&[YAML]).replace("kind: List\n", ""), 1, "has no kind"),
        (json().replace("}]}}", "}]"), 3, "EOF while parsing"),
        ("Error from server".into(), 1, "not a Kubernetes object"),
        (format!("a: {}{}", "[".repeat(120), "]".repeat(120)), 1, "nested over"),
        (format!("x: {{a0: &a0 x, {}}}", aliases.collect::<String>()), 1, "aliases expand"),
    ] {
        let (thread, bytes) = (thread::Builder::new().stack_size(yaml::STACK_BYTES), text.clone());
        let parsing = thread.spawn(move || parse(bytes.as_bytes(), "node")).unwrap();
        let broken = parsing.join().unwrap().expect_err(&text);
        let message = format!("{}; {}", broken.problem, broken.remedy);
        assert!(broken.line == line && message.contains(cause), "{text}\n{broken:?}");
    }
}
