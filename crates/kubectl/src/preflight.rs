//! `kubectl sluice preflight`: what would differ if kube-proxy's DaemonSet ran sluice's image.

mod command_line;
mod daemon_set;
mod nodes;
mod report;
mod services;
mod settings;

use k8s_openapi::api::apps::v1::DaemonSet;

use self::daemon_set::Proxy;
use self::report::{Check, Report, Verdict};
use crate::api::{Api, Error};
use crate::arguments::{Connection, Swap};

pub(crate) async fn run(api: &Api, connection: &Connection, swap: &Swap) -> Report {
    let namespace = connection.namespace.as_deref().unwrap_or("kube-system");
    let name = format!("{namespace}/{}", swap.daemonset);
    let fetched = api.get::<DaemonSet>(namespace, &swap.daemonset).await;
    let proxy = fetched.as_ref().ok().and_then(Proxy::of);
    let mut findings = match (&proxy, &fetched) {
        (Some(proxy), _) => proxy.check(&name),
        (None, Err(error)) if !matches!(error, Error::NotFound(_)) => {
            vec![Check::DaemonSet.unreadable(format!("the DaemonSet {name}"), error)]
        }
        (None, _) => vec![Check::DaemonSet.unchecked(
            format!("there is no DaemonSet {name}, so there is no image to swap"),
            "give --namespace and --daemonset if it has another name; if kube-proxy runs in another \
             way or not at all, install sluice's own DaemonSet",
        )],
    };
    let settings = settings::check(api, namespace, proxy.as_ref(), &mut findings).await;
    findings.extend(nodes::check(api, proxy.as_ref()).await);
    findings.extend(services::check(api, settings.as_ref()).await);

    let verdict = Verdict::of(&findings);
    let flags = |context_flag| target_flags(connection, context_flag);
    let kubectl = format!("kubectl{} -n {namespace}", flags("--context"));
    let daemon_set = format!("daemonset/{}", swap.daemonset);
    let (next, undo) = match (&proxy, &fetched) {
        (Some(proxy), _) if verdict == Verdict::Ready => {
            let image = quoted(&swap.image);
            let container = &proxy.container.name;
            (
                format!("{kubectl} set image {daemon_set} {container}={image}"),
                Some(format!("{kubectl} rollout undo {daemon_set}")),
            )
        }
        (_, Err(Error::NotFound(_))) if verdict != Verdict::Blocked => {
            // The kubeconfig's own server may be one that only this machine reaches, as on k3s.
            let values = "--set apiServer=API_SERVER --set image.repository=REPOSITORY \
                          --set config.mode=MODE --set-literal config.clusterCIDR=POD_CIDR";
            let flags = flags("--kube-context");
            (format!("helm{flags} install sluice deploy/helm -n {namespace} {values}"), None)
        }
        _ => {
            let words = std::env::args_os().skip(1);
            let words = Vec::from_iter(words.map(|it| quoted(&it.to_string_lossy())));
            (format!("kubectl sluice {}", words.join(" ")), None)
        }
    };
    Report { findings, verdict, next, undo }
}

/// A printed command must reach the cluster that was checked.
fn target_flags(connection: &Connection, context_flag: &str) -> String {
    let is_kubectl = context_flag == "--context";
    let flags = [
        ("--kubeconfig", connection.kubeconfig.as_ref().map(|it| it.display().to_string())),
        (context_flag, connection.context.clone()),
        ("--cluster", connection.cluster.clone().filter(|_| is_kubectl)),
        ("--user", connection.user.clone().filter(|_| is_kubectl)),
        (
            if is_kubectl { "--server" } else { "--kube-apiserver" },
            connection.server.as_ref().map(ToString::to_string),
        ),
    ];
    let given = flags.iter().filter_map(|(flag, value)| Some((flag, quoted(value.as_ref()?))));
    given.map(|(flag, value)| format!(" {flag} {value}")).collect()
}

fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), Into::into)
}
