//! Changes slices at random moments, and times how soon new connections follow.
//!
//! Every other change switches a probed Service from one real pod to another. The rest replace an
//! endpoint of some other Service.

use std::{
    net::{IpAddr, SocketAddr},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;
use sluice_lab::{Api, Process};

use crate::{
    prober::{Client, LIMIT, Prober},
    samples::Samples,
    usage,
};

pub(crate) const CHANGES_A_SECOND: usize = 20;
const CONNECT_TIMEOUT: Duration = Duration::from_millis(5);

/// A Service with one ready endpoint.
pub(crate) struct Probed {
    pub(crate) address: SocketAddr,
    /// Two pods, each with a slice in which only it is ready. The first pair is the current one.
    pub(crate) versions: [(IpAddr, Value); 2],
}

/// The results of the churn phase, all in seconds.
pub(crate) struct Churn {
    /// From just before the API request until a new connection reaches the new pod.
    pub(crate) lag: Samples,
    /// From the same moment until the API server's reply.
    pub(crate) write: Samples,
    pub(crate) cpu_a_minute: f64,
}

/// A switch that no connection has followed yet.
struct Switch {
    service: Probed,
    written: Instant,
    last_probe: Instant,
}

impl Switch {
    /// Early probes are close together, to time a fast proxy precisely. Later ones are further
    /// apart, so that they take no CPU from a slow proxy.
    fn next_probe(&self) -> Instant {
        let age = self.last_probe - self.written;
        let gap = match age.as_millis() {
            ..10 => Duration::from_micros(200),
            10..25 => Duration::from_micros(500),
            _ => (age / 10).min(Duration::from_millis(100)),
        };
        self.last_probe + gap
    }
}

/// Switches start only within `window`. The other changes go on until the last switch is followed.
pub(crate) fn run(
    api: &Api,
    prober: &Prober,
    proxy: &Process,
    probed: Vec<Probed>,
    mut other_change: impl FnMut() -> Value,
    window: Duration,
) -> Churn {
    let (release, idle) = mpsc::channel();
    probed.into_iter().for_each(|service| release.send(service).expect("the receiver is here"));
    let (announce, switches) = mpsc::channel();
    thread::scope(|scope| {
        let follower =
            scope.spawn(|| prober.run(move |client| follow(&client, &switches, &release)));
        let (started, cpu_before) = (Instant::now(), usage::cpu_time(proxy));
        let mut moments = moments(started).peekable();
        let mut writes = Vec::new();
        while let Some(moment) = moments.next_if(|&moment| moment < started + window) {
            let service = if writes.len() % 2 == 0 { idle.try_recv().ok() } else { None };
            let switch = service.map(|mut service| {
                service.versions.swap(0, 1);
                (service, announce.clone())
            });
            let slice = match &switch {
                Some((service, _)) => service.versions[0].1.clone(),
                None => other_change(),
            };
            sleep_until(moment);
            // Each write has a thread, so that a slow one does not delay the next.
            writes.push(scope.spawn(move || {
                let written = Instant::now();
                if let Some((service, announce)) = switch {
                    let _ = announce.send(Switch { service, written, last_probe: written });
                }
                api.replace(&slice);
                written.elapsed().as_secs_f64()
            }));
        }
        sleep_until(started + window);
        let cpu = usage::cpu_time(proxy).saturating_sub(cpu_before);
        let cpu_a_minute = 60.0 * cpu.div_duration_f64(started.elapsed());

        drop(announce);
        for moment in moments.take_while(|_| !follower.is_finished()) {
            proxy.assert_running();
            sleep_until(moment);
            api.replace(&other_change());
        }
        let writes = writes.into_iter().map(|write| write.join().expect("write a slice"));
        let write = Samples::new(writes);
        Churn { lag: follower.join().expect("follow the switches"), write, cpu_a_minute }
    })
}

/// The times of the changes: random within each second, and the same for every proxy.
fn moments(start: Instant) -> impl Iterator<Item = Instant> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..).flat_map(move |second| {
        let moment = |_| start + Duration::from_secs_f64(f64::from(second) + random.f64());
        let mut moments: [_; CHANGES_A_SECOND] = std::array::from_fn(moment);
        moments.sort_unstable();
        moments
    })
}

/// Probes each switch until a connection reaches the new pod, and then makes its Service
/// available for another switch.
fn follow(client: &Client, switches: &Receiver<Switch>, release: &Sender<Probed>) -> Samples {
    let (mut open, mut lags) = (Vec::<Switch>::new(), Vec::new());
    loop {
        let Some((due, position)) = open.iter().map(Switch::next_probe).zip(0..).min() else {
            let Ok(switch) = switches.recv() else { return Samples::new(lags) };
            open.push(switch);
            continue;
        };
        match switches.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(switch) => {
                open.push(switch);
                continue;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => sleep_until(due),
        }
        let Switch { service, written, last_probe } = &mut open[position];
        let sent = Instant::now();
        assert!(sent - *written < LIMIT, "{} never followed its slice", service.address);
        let arrival = client.connect(service.address, CONNECT_TIMEOUT);
        if arrival.is_some_and(|arrival| arrival.pod == service.versions[0].0) {
            // The rules changed between the two probes. The middle favours neither a fast proxy
            // nor a slow one.
            let changed = *last_probe + last_probe.elapsed() / 2;
            lags.push((changed - *written).as_secs_f64());
            let _ = release.send(open.swap_remove(position).service);
        } else {
            *last_probe = sent;
        }
    }
}

fn sleep_until(moment: Instant) {
    thread::sleep(moment.saturating_duration_since(Instant::now()));
}
