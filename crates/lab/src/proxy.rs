//! sluice, or the real kube-proxy in its place, on a node.

use std::{env, ffi::OsString, io, net::SocketAddr, ops::Deref, path::PathBuf, process::Command};

use crate::{
    Family, Finished, HEALTHZ_PORT, Host, Node, Process, Response, Source, addresses::PODS,
    unprivileged, wait_for,
};

/// The sluice that Cargo built beside the running program, or the one that `SLUICE_BIN` names.
#[track_caller]
pub fn sluice_binary() -> PathBuf {
    if let Some(path) = env::var_os("SLUICE_BIN") {
        return path.into();
    }
    let this = env::current_exe().expect("find the running program");
    // Tests and benchmarks are one directory further down than binaries.
    let mut candidates = this.ancestors().skip(1).take(2).map(|dir| dir.join("sluice"));
    candidates.find(|file| file.is_file()).expect("sluice is not built: run `cargo build`")
}

impl Node {
    /// sluice on this node, reading from `source`.
    pub fn sluice(&self, source: &(impl Source + ?Sized)) -> ProxyCommand {
        self.sluice_without_source().args(source.flags())
    }

    /// sluice on this node, with neither `-f` nor `--kubeconfig` yet.
    pub fn sluice_without_source(&self) -> ProxyCommand {
        ProxyCommand::new(self, Command::new(sluice_binary()))
    }

    /// kube-proxy in nftables mode on this node. It passes `/healthz` before it has any rules.
    pub fn kube_proxy(&self, cluster: &impl Source) -> ProxyCommand {
        let command = ProxyCommand::new(self, crate::tool("kube-proxy"));
        command.args(cluster.flags()).args(["--proxy-mode=nftables", "--oom-score-adj=0"])
    }
}

/// A proxy that is yet to start.
///
/// It is given the node's name, the lab's cluster CIDRs and `--conntrack-max-per-core=0`. A later
/// `--flag=value` replaces an earlier one of the same name.
#[derive(Debug)]
#[must_use]
pub struct ProxyCommand {
    node: Host,
    command: Command,
    args: Vec<String>,
}

impl ProxyCommand {
    fn new(node: &Host, command: Command) -> Self {
        Self { node: node.clone(), command, args: Vec::new() }.args([
            format!("--hostname-override={}", node.name()),
            format!("--cluster-cidr={PODS}"),
            "--conntrack-max-per-core=0".into(),
        ])
    }

    /// Adds an argument.
    pub fn arg(mut self, arg: impl Into<String>) -> Self {
        let arg = arg.into();
        if let Some((flag, _)) = arg.split_once('=').filter(|_| arg.starts_with("--")) {
            self = self.without(flag);
        }
        self.args.push(arg);
        self
    }

    /// Adds arguments.
    pub fn args(self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        args.into_iter().fold(self, Self::arg)
    }

    /// Removes `flag=value`.
    pub fn without(mut self, flag: &str) -> Self {
        self.args.retain(|arg| arg.split_once('=').is_none_or(|(name, _)| name != flag));
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.command.env(name, value.into());
        self
    }

    /// Runs another binary, such as an earlier release. Call this before `wrapped_in`, `env` and
    /// `unprivileged`.
    pub fn program(self, path: PathBuf) -> Self {
        Self { command: Command::new(path), ..self }
    }

    /// Runs it through `wrapper`, such as `unshare`. Call this before `env` and `unprivileged`.
    pub fn wrapped_in(mut self, mut wrapper: Command) -> Self {
        wrapper.arg(self.command.get_program());
        self.command = wrapper;
        self
    }

    /// Takes away all its capabilities.
    pub fn unprivileged(mut self) -> Self {
        unprivileged(&mut self.command);
        self
    }

    /// Starts it, and waits until `/healthz` passes.
    #[track_caller]
    pub fn start(self) -> Proxy {
        let proxy = self.spawn();
        proxy.wait_until_healthy();
        proxy
    }

    /// Starts it.
    pub fn spawn(self) -> Proxy {
        let (node, command) = self.finish();
        Proxy { process: node.spawn(command), node }
    }

    /// Runs it to its end, with `input` as its standard input.
    pub fn run(self, input: &str) -> Finished {
        let (node, command) = self.finish();
        node.run(command, input)
    }

    fn finish(mut self) -> (Host, Command) {
        // When the tests run in a pod, the proxy must not find that pod's cluster.
        for variable in ["KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"] {
            if self.command.get_envs().all(|(name, _)| name != variable) {
                self.command.env_remove(variable);
            }
        }
        self.command.args(self.args);
        (self.node, self.command)
    }
}

/// A running proxy. Dropping it kills it and leaves its rules.
#[derive(Debug)]
pub struct Proxy {
    node: Host,
    process: Process,
}

impl Proxy {
    /// Asks [`HEALTHZ_PORT`] from the node itself.
    pub fn get(&self, path: &str) -> io::Result<Response> {
        self.node.get(SocketAddr::new(Family::V4.loopback(), HEALTHZ_PORT), path)
    }

    /// Waits until `path` on [`HEALTHZ_PORT`] answers with `status`.
    #[track_caller]
    pub fn wait_for_status(&self, path: &str, status: u16) -> Response {
        let ask = || {
            self.assert_running();
            self.get(path)
        };
        let what = format!("{path} on {} to answer {status}", self.node.name());
        wait_for(&what, ask, |reply| reply.as_ref().is_ok_and(|it| it.status == status)).unwrap()
    }

    /// Waits until `/healthz` passes, and for the first sync: rules that it has found pass too.
    #[track_caller]
    pub fn wait_until_healthy(&self) {
        self.wait_for_status("/healthz", 200);
        let readyz = || {
            self.assert_running();
            self.get("/readyz").ok()
        };
        wait_for("the first sync", readyz, |reply| {
            reply.as_ref().is_some_and(|it| !it.body.contains("[-]first-sync"))
        });
    }
}

impl Deref for Proxy {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
