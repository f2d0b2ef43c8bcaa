//! A real etcd and kube-apiserver, and on request kube-controller-manager.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    time::Duration,
};

use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Api, Family, Host, Lab, Process, Source, addresses::SERVICES, scratch_dir, tool, wait_within,
};

const API_PORT: u16 = 6443;
/// An API server needs several seconds of CPU to start, and shares the machine with other tests.
const START_LIMIT: Duration = Duration::from_secs(180);

/// Who a kubeconfig speaks for.
#[derive(Clone, Copy, Debug)]
pub enum User {
    /// May do anything.
    Admin,
    /// Has the permissions that every cluster gives kube-proxy. Proxies run as this user.
    KubeProxy,
    /// Has no permissions until a test binds some to it.
    Newcomer,
}

impl User {
    const ALL: [Self; 3] = [Self::Admin, Self::KubeProxy, Self::Newcomer];

    /// The name that role bindings use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::KubeProxy => "system:kube-proxy",
            Self::Newcomer => "newcomer",
        }
    }

    fn token(self) -> String {
        format!("token-{self:?}")
    }

    fn token_file_line(self) -> String {
        let group = if matches!(self, Self::Admin) { "system:masters" } else { "lab" };
        format!("{},{},{self:?},{group}\n", self.token(), self.name())
    }

    fn kubeconfig(self, dir: &Path) -> PathBuf {
        dir.join(format!("{self:?}.kubeconfig"))
    }
}

/// A control plane on the lab's control host, with a Node object for each node.
pub struct ControlPlane {
    /// A client with all permissions.
    pub api: Api,
    host: Host,
    api_server: Mutex<Process>,
    api_server_flags: &'static [&'static str],
    etcd: Mutex<Process>,
    dir: TempDir,
}

impl ControlPlane {
    /// Starts etcd and the API server, and waits until they are ready.
    pub fn start(lab: &Lab) -> Self {
        Self::start_with(lab, &[])
    }

    /// [`start`](Self::start), with more flags for the API server.
    pub fn start_with(lab: &Lab, flags: &'static [&str]) -> Self {
        let (host, dir) = (lab.control.clone(), scratch_dir());
        write_credentials(host.at(Family::V4, API_PORT), dir.path());

        let etcd = Mutex::new(spawn_etcd(&host, dir.path()));
        let api_server = Mutex::new(spawn_api_server(&host, dir.path(), flags));
        let api = Api::connect(host.netns(), &User::Admin.kubeconfig(dir.path()))
            .unwrap_or_else(|error| panic!("cannot make an API client: {error}"));
        let cluster = Self { api, host, api_server, api_server_flags: flags, etcd, dir };
        cluster.wait_until_ready();
        for node in &lab.nodes {
            cluster.api.create(&node.object());
        }
        cluster
    }

    /// The API server's address.
    pub fn address(&self) -> SocketAddr {
        self.host.at(Family::V4, API_PORT)
    }

    /// The path of a kubeconfig.
    pub fn kubeconfig(&self, user: User) -> PathBuf {
        user.kubeconfig(self.dir.path())
    }

    /// Gives `work` the API server's process, to signal it or read its log.
    pub fn with_api_server<T>(&self, work: impl FnOnce(&Process) -> T) -> T {
        work(&self.api_server.lock())
    }

    /// Gives `work` etcd's process. While that is stopped, the API server has only its cache.
    pub fn with_etcd<T>(&self, work: impl FnOnce(&Process) -> T) -> T {
        work(&self.etcd.lock())
    }

    /// Kills the API server. etcd keeps the objects.
    pub fn stop_api_server(&self) {
        self.with_api_server(Process::kill);
    }

    /// Kills the API server if it runs, starts another and waits until that is ready.
    pub fn restart_api_server(&self) {
        self.stop_api_server();
        *self.api_server.lock() =
            spawn_api_server(&self.host, self.dir.path(), self.api_server_flags);
        self.wait_until_ready();
    }

    /// Takes a snapshot of etcd, in place of any earlier one.
    pub fn save_snapshot(&self) {
        self.run_etcd_tool("etcdctl", &["snapshot", "save", "snapshot.db"]);
    }

    /// Restores the snapshot as Kubernetes prescribes, with the API server stopped. etcd's revision
    /// goes back to that of the snapshot.
    pub fn restore_snapshot(&self) {
        self.stop_api_server();
        self.with_etcd(Process::kill);
        fs::remove_dir_all(self.dir.path().join("etcd")).expect("remove etcd's data");
        // etcd 3.5 moved this command to another program.
        let is_old = self.run_etcd_tool("etcdctl", &["version"]).contains("version: 3.4");
        let program = if is_old { "etcdctl" } else { "etcdutl" };
        self.run_etcd_tool(program, &["snapshot", "restore", "snapshot.db", "--data-dir=etcd"]);
        *self.etcd.lock() = spawn_etcd(&self.host, self.dir.path());
        self.restart_api_server();
    }

    fn run_etcd_tool(&self, program: &str, args: &[&str]) -> String {
        let mut command = tool(program);
        command.current_dir(&self.dir).args(args);
        self.host.run(command, "").success()
    }

    /// Makes the API server refuse the token of `user` from its next start on.
    pub fn revoke(&self, user: User) {
        let path = self.dir.path().join("tokens");
        let tokens = fs::read_to_string(&path).expect("read the token file");
        fs::write(path, tokens.replace(&user.token_file_line(), "")).expect("write the token file");
    }

    /// Starts kube-controller-manager with the controller that writes slices from Pods.
    pub fn start_controller_manager(&self) -> Process {
        let mut command = tool("kube-controller-manager");
        command.arg("--kubeconfig").arg(self.kubeconfig(User::Admin));
        command.args(["--controllers=endpointslice", "--leader-elect=false", "--secure-port=0"]);
        self.host.spawn(command)
    }

    fn wait_until_ready(&self) {
        for path in ["/readyz", "/api/v1/namespaces/default/services/kubernetes"] {
            let ask = || {
                self.with_api_server(Process::assert_running);
                self.api.request(Method::GET, path, None)
            };
            wait_within(START_LIMIT, path, ask, Result::is_ok).expect("accepted above");
        }
    }
}

impl Source for ControlPlane {
    fn apply(&self, objects: &[Value]) {
        objects.iter().for_each(|object| self.api.apply(object));
    }

    fn delete(&self, objects: &[Value]) {
        objects.iter().for_each(|object| self.api.delete(object));
    }

    fn flags(&self) -> Vec<String> {
        vec![format!("--kubeconfig={}", self.kubeconfig(User::KubeProxy).display())]
    }
}

fn write_credentials(server: SocketAddr, dir: &Path) {
    let tokens = User::ALL.map(User::token_file_line).concat();
    fs::write(dir.join("tokens"), tokens).expect("write the token file");
    for user in User::ALL {
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": {
                "server": format!("https://{server}"),
                "certificate-authority": dir.join("certs/apiserver.crt"),
            }}],
            "users": [{"name": "lab", "user": {"token": user.token()}}],
        });
        fs::write(user.kubeconfig(dir), format!("{kubeconfig:#}")).expect("write a kubeconfig");
    }
}

fn spawn_etcd(host: &Host, dir: &Path) -> Process {
    let mut etcd = tool("etcd");
    etcd.current_dir(dir).args(["--data-dir=etcd", "--unsafe-no-fsync"]);
    // Without these a lone member waits out a whole election timeout before it serves.
    etcd.args(["--heartbeat-interval=20", "--election-timeout=100"]);
    let etcd = host.spawn(etcd);
    wait_for_port(host, &etcd, SocketAddr::new(Family::V4.loopback(), 2379));
    etcd
}

fn spawn_api_server(host: &Host, dir: &Path, flags: &[&str]) -> Process {
    let address = host.at(Family::V4, API_PORT);
    let mut command = tool("kube-apiserver");
    command.current_dir(dir).env("GOGC", "400").args([
        "--etcd-servers=http://127.0.0.1:2379",
        "--cert-dir=certs",
        &format!("--advertise-address={}", address.ip()),
        &format!("--bind-address={}", address.ip()),
        "--token-auth-file=tokens",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://lab.invalid",
        // The server makes this key for TLS before it reads these flags, and any key will do.
        "--service-account-key-file=certs/apiserver.key",
        "--service-account-signing-key-file=certs/apiserver.key",
        &format!("--service-cluster-ip-range={SERVICES}"),
        "--endpoint-reconciler-type=none",
        "--disable-admission-plugins=ServiceAccount",
    ]);
    command.args(flags);
    let server = host.spawn(command);
    // Clients need its certificate, which it writes before the key.
    let made = || {
        server.assert_running();
        dir.join("certs/apiserver.key").exists()
    };
    wait_within(START_LIMIT, "the API server's certificate", made, |&made| made);
    server
}

fn wait_for_port(host: &Host, server: &Process, address: SocketAddr) {
    let connect = || {
        server.assert_running();
        host.netns().run(|| TcpStream::connect(address))
    };
    wait_within(START_LIMIT, &format!("a listener on {address}"), connect, Result::is_ok)
        .expect("accepted above");
}
