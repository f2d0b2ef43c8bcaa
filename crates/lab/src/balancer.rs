//! A real HAProxy in front of a Service's node ports.

use std::{fmt::Write, fs, net::SocketAddr};

use tempfile::TempDir;

use crate::{Family::V4, Host, Lab, Node, Process, Service, scratch_dir, tool, wait_for};

/// The column of `UP` or `DOWN` in HAProxy's statistics.
const STATUS: usize = 17;

/// It probes each second, drops a node after two failures and never retries a connection.
pub(crate) struct Balancer {
    pub(crate) address: SocketAddr,
    statistics: SocketAddr,
    host: Host,
    process: Process,
    _dir: TempDir,
}

impl Balancer {
    /// Starts it on the lab's client, to probe `health_port` on both nodes.
    pub(crate) fn start(lab: &Lab, service: &Service, health_port: u16) -> Self {
        let node_port = service.node_port();
        let [address, statistics] =
            [node_port, node_port + 1].map(|port| SocketAddr::new(V4.loopback(), port));
        // It gives up before TCP would send a second SYN, which is a retry too.
        let mut config = format!(
            "global
                nbthread 1
                maxconn 100
            defaults
                retries 0
                timeout connect 900ms
                timeout check 30s
                timeout client 30s
                timeout server 30s
            listen statistics
                mode http
                bind {statistics}
                stats uri /
            listen service
                mode tcp
                bind {address}
                balance roundrobin
                option httpchk GET /healthz
                default-server check port {health_port} inter 1s fall 2 rise 2\n"
        );
        for node in &lab.nodes {
            let _ = writeln!(config, "server {} {}", node.name(), node.at(V4, node_port));
        }
        let dir = scratch_dir();
        fs::write(dir.path().join("config"), config).expect("write HAProxy's configuration");
        let mut haproxy = tool("haproxy");
        haproxy.current_dir(&dir).args(["-db", "-f", "config"]);
        let host = lab.client.clone();
        Self { address, statistics, process: host.spawn(haproxy), host, _dir: dir }
    }

    /// Waits until its probes have found `node` to be up, or down.
    #[track_caller]
    pub(crate) fn wait_until(&self, node: &Node, up: bool) {
        let expected = if up { "UP" } else { "DOWN" };
        let status = || {
            self.process.assert_running();
            let table = self.host.get(self.statistics, "/;csv").ok()?.body;
            let row = table.lines().find(|row| row.split(',').nth(1) == Some(node.name()))?;
            row.split(',').nth(STATUS).map(str::to_owned)
        };
        let what = format!("HAProxy to have {} {expected}", node.name());
        wait_for(&what, status, |status| status.as_deref() == Some(expected));
    }
}
