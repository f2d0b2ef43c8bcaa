//! The lab's own instruments, checked without a proxy.

use sluice_lab::{Family, Lab, Outcome, POD_PORT, Probe, Protocol, Service, addresses::CLIENTS};

#[test]
fn probes_tell_answers_from_refusals_and_silence() {
    let lab = Lab::new();
    let [a, b] = &lab.nodes;
    let (near, far) = (a.pod("near"), b.pod("far"));
    let _on_node = a.serve(POD_PORT);
    let stopped = b.pod("stopped");
    stopped.stop();

    std::thread::scope(|scope| {
        for family in Family::ALL {
            for protocol in Protocol::ALL {
                let outcome = near.probe(protocol, far.at(family, POD_PORT));
                assert_eq!(outcome, Outcome::answered("far", near.ip(family)), "{protocol:?}");

                let source = CLIENTS.nth(family, 1000);
                let probe = Probe::new(protocol, a.at(family, POD_PORT)).from(source);
                assert_eq!(lab.client.send(probe), Outcome::answered("node-a", source), "{probe}");

                let probe = Probe::new(protocol, stopped.at(family, POD_PORT));
                assert_eq!(near.tally(probe, 100).0, [(Outcome::Refused, 100)].into(), "{probe}");

                let probe = Probe::new(protocol, Service::new("none", 1).cluster_ip(family));
                let near = &near;
                scope.spawn(move || assert_eq!(near.send(probe), Outcome::Silent, "{probe}"));
            }
        }
    });
}

#[test]
fn a_stopped_pod_finishes_its_open_connections() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let pod = node.pod("web");
    let address = pod.at(Family::V4, POD_PORT);
    let mut open = node.connect(Protocol::Tcp, address).unwrap();
    assert_eq!(open.exchange().pod(), Some("web"));

    let traffic = node.traffic(Probe::new(Protocol::Tcp, address));
    traffic.wait_for_more(10);
    assert_eq!(traffic.take().failures(), 0);
    pod.stop();
    traffic.wait_for_more(10);
    assert!(traffic.stop().0.contains_key(&Outcome::Refused));
    assert_eq!(open.exchange().pod(), Some("web"));
}
