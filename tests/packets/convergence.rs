//! After any sequence of changes, the kernel holds what a fresh compile gives.

use std::env;

use sluice_lab::{Lab, Manifests, Source};

use crate::support::{Changes, Tables};

const ROUNDS: u32 = 40;

/// `SEED=N` tries another sequence.
#[test]
fn random_changes_and_restarts_leave_the_tables_of_a_fresh_compile() {
    let seed = env::var("SEED").map_or(1, |seed| seed.parse().expect("SEED is a number"));
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let manifests = Manifests::new();
    manifests.apply(&[node.object()]);
    let sluice = || node.sluice(&manifests).arg("--detect-local-mode=NodeCIDR");
    let mut proxy = sluice().start();
    let mut changes = Changes::new(seed, node);

    for round in 1..=ROUNDS {
        println!("seed {seed}, round {round}");
        let restarts = round % 13 == 0;
        if restarts {
            proxy.kill();
        }
        for _ in 0..[1, 4, 12][round as usize % 3] {
            changes.make_one(&manifests);
        }
        if restarts {
            proxy = sluice().start();
        }
        lab.settle(&manifests, [node]);
        let fresh = Tables::compiled(sluice());
        fresh.assert_in_force(node);
        if round % 10 == 0 {
            fresh.wait_until_alone(node);
        }
        // A failed commit is mended by reading the table back, which would hide a wrong difference.
        assert!(!proxy.log().contains("ERROR"), "{}", proxy.log());
    }
}
