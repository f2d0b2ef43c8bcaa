use std::fs;

use sluice_model::{ApiStatus, StreamError};

use super::failure::Failure;
use super::request::{Collection, Freshness, Query};
use super::*;

#[test]
fn requests_ask_for_the_right_objects_and_version() {
    let seen = Freshness::NotOlderThan("7".into());
    for (kind, query, path) in [
        (
            Kind::Service,
            Query::List(&Freshness::Any),
            "/api/v1/services?resourceVersion=0&limit=500",
        ),
        (
            Kind::Service,
            Query::NextPage { token: "a&b=" },
            "/api/v1/services?continue=a%26b%3D&limit=500",
        ),
        (
            Kind::EndpointSlice,
            Query::List(&Freshness::Latest),
            "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=%21service.kubernetes.io%2Fheadless",
        ),
        (
            Kind::ServiceCidr,
            Query::List(&seen),
            "/apis/networking.k8s.io/v1/servicecidrs?resourceVersion=7&resourceVersionMatch=NotOlderThan",
        ),
        (
            Kind::Node,
            Query::Watch { from: "7", seconds: 60 },
            "/api/v1/nodes?watch=true&allowWatchBookmarks=true&resourceVersion=7&timeoutSeconds=60\
             &fieldSelector=metadata.name%3Dnode-a",
        ),
    ] {
        assert_eq!(Collection::of(kind, "node-a").path(query), path);
    }
    assert_eq!(
        Collection::of(Kind::Service, "node-a").empty().path(Query::List(&Freshness::Latest)),
        "/api/v1/namespaces/default/services?fieldSelector=metadata.name%3Dsluice-revision-check"
    );
}

#[test]
fn a_watch_is_resumed_unless_it_would_fail_again() {
    let status = |code, message: &str| ApiStatus { code, message: message.into() };
    let refused =
        |code, message| Failure::Refused { status: status(code, message), retry_after: None };
    for (failure, relist) in [
        (Failure::Closed, false),
        (refused(503, ""), false),
        (refused(504, "Timeout"), false),
        (Failure::Aborted(status(429, "")), false),
        (refused(410, ""), true),
        (refused(504, "Timeout: Too large resource version: 9, current: 1"), true),
        (Failure::Aborted(status(410, "")), true),
        (Failure::Malformed(StreamError::TooLarge), true),
    ] {
        assert_eq!(failure.needs_relist(), relist, "{failure}");
    }
}

#[tokio::test]
async fn a_bad_kubeconfig_is_named_but_not_quoted() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config");
    for text in ["", "users:\n- name: a\n  user: {token: hunter2\n", "current-context: gone\n"] {
        fs::write(&path, text).unwrap();
        let error = format!("{:#}", connect::configure(Some(&path), None).unwrap_err());
        assert!(
            error.contains(path.to_str().unwrap()) && error.contains("--kubeconfig"),
            "{error}"
        );
        assert!(!error.contains("hunter2"), "{error}");
    }
}
