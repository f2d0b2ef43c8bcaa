//! client-go's metrics of requests to the API server.

use std::sync::Arc;
use std::time::Instant;

use http::{Request, Uri};
use kube::Client;
use kube::client::Body;

use super::Metrics;

impl Metrics {
    /// A client that sends by `client`, whose server is at the URL `server`, and is counted.
    pub(crate) fn count_requests(self: &Arc<Self>, client: Client, server: &str) -> Client {
        let (metrics, host) = (self.clone(), host(server));
        let namespace = client.default_namespace().to_owned();
        let send = move |request: Request<Body>| {
            let (metrics, host, client) = (metrics.clone(), host.clone(), client.clone());
            async move {
                let (method, started) = (request.method().clone(), Instant::now());
                let mut query = request.uri().query().unwrap_or_default().split('&');
                let is_watch = query.any(|pair| pair == "watch=true");
                let result = client.send(request).await;

                let status = result.as_ref().ok().map(|response| response.status());
                let code = status.as_ref().map_or("<error>", |status| status.as_str());
                metrics.requests.with_label_values(&[code, &host, method.as_str()]).inc();
                if !is_watch {
                    let labels = [&*host, method.as_str()];
                    let took = started.elapsed().as_secs_f64();
                    metrics.request_duration.with_label_values(&labels).observe(took);
                }
                result
            }
        };
        Client::new(tower::service_fn(send), namespace)
    }
}

/// The host and port, without any credentials that the URL holds.
fn host(server: &str) -> Arc<str> {
    let url: Uri = server.parse().unwrap_or_default();
    let authority = url.authority().map_or("", |authority| authority.as_str());
    authority.rsplit_once('@').map_or(authority, |(_, host)| host).into()
}
