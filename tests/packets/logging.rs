//! Standard error that takes no lines holds up neither the routing nor the exit.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
    thread,
};

use nix::{sys::stat::Mode, unistd::mkfifo};
use serde_json::json;
use sluice_lab::{Lab, Node, Proxy, Service, Signal, Source, StubApi, scratch_dir, tool, wait_for};

use crate::metrics::Scrape;

fn dropped(node: &Node) -> f64 {
    Scrape::of(node).value("sluice_log_lines_dropped_total").expect("the count of dropped lines")
}

fn spawn_logging_to(path: &Path, node: &Node, api: &StubApi) -> Proxy {
    let mut shell = tool("sh");
    shell.args(["-c", r#"exec "$@" 2>"$0""#]).arg(path);
    node.sluice(api).wrapped_in(shell).spawn()
}

/// Starts sluice with a pipe that nobody reads, and makes it log until it drops lines.
fn stall(lab: &Lab) -> (Proxy, File) {
    let (node, api, dir) = (&lab.nodes[0], StubApi::start(lab), scratch_dir());
    let path = dir.path().join("pipe");
    mkfifo(&path, Mode::S_IRWXU).unwrap();
    api.apply(&[node.object()]);
    let proxy = spawn_logging_to(&path, node, &api);
    let pipe = File::open(&path).unwrap();
    proxy.wait_until_healthy();

    // The warning about an unreadable Service holds its name.
    let mut names = (0..).map(|number| format!("{}-{number}", "a".repeat(240)));
    let unreadable = |name: String| Service::new(&name, 1).with(json!({"spec": {"ports": "80"}}));
    let log_more = || {
        api.apply(&Vec::from_iter(names.by_ref().take(1000).map(|it| unreadable(it).object())));
        lab.settle(&api, [node]);
        dropped(node)
    };
    wait_for("dropped lines", log_more, |&count| count > 0.0);
    lab.settle(&api, [node]);
    proxy.wait_until_healthy();
    (proxy, pipe)
}

#[test]
fn a_stalled_reader_delays_neither_syncs_nor_the_exit() {
    let lab = Lab::new();
    let (proxy, _pipe) = stall(&lab);
    proxy.signal(Signal::SIGTERM);
    assert!(proxy.wait().success());
}

#[test]
fn a_reader_that_resumes_learns_of_the_loss_and_gets_the_last_lines() {
    let lab = Lab::new();
    let (proxy, pipe) = stall(&lab);
    let reader = thread::spawn(move || {
        let mut lines = BufReader::new(pipe).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains("log lines were dropped")));
        lines
    });
    wait_for("the report of the loss", || reader.is_finished(), |&is_read| is_read);
    let mut lines = reader.join().unwrap();
    proxy.signal(Signal::SIGTERM);
    assert!(lines.any(|line| line.contains("the ports are closed")));
    assert!(proxy.wait().success());
}

#[test]
fn lines_that_a_full_disk_refuses_are_counted() {
    let lab = Lab::new();
    let (node, api) = (&lab.nodes[0], StubApi::start(&lab));
    api.apply(&[node.object()]);
    let proxy = spawn_logging_to(Path::new("/dev/full"), node, &api);
    proxy.wait_until_healthy();
    wait_for("dropped lines", || dropped(node), |&count| count > 0.0);
}
