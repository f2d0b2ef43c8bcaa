//! An upgrade in the middle of an outage.

use sluice_lab::Family::V4;
use sluice_lab::{Probe, Protocol, Service, Source, wait_for};

use super::{fail, mend, metric, wait_for_ejected};
use crate::support::Site;

#[test]
fn a_successor_keeps_an_endpoint_ejected_until_it_recovers() {
    let site = Site::new();
    let (node, [one, two, _], web) = (site.node(), &site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[one.ready(), two.ready()]);
    let _old = site.sluice().start();
    let tally = || node.tally(Probe::new(Protocol::Tcp, web.cluster_ip(V4)), 40);
    fail(one, "meta l4proto tcp reject with tcp reset");
    tally();
    wait_for_ejected(node, "refused", 1);

    let new = site.sluice().spawn();
    let written = new.wait_for_log("the rules are in force");
    assert!(written.contains("operations=0 "), "{written}");
    assert_eq!(tally().by_pod(), [("two", 40)].into());
    mend(one);
    new.wait_for_log("is no longer ejected");
    wait_for("the pod to be chosen", tally, |it| it.pods() == ["one", "two"]);
    assert_eq!(metric(node, "ejections_total", "refused"), 0.0);
}
