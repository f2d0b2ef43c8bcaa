//! Changes slices at random moments, and times how soon new connections follow.
//!
//! Every other change is a *flip*, which moves a probed Service from one real pod to another. The
//! rest replace an endpoint of some other Service.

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
const PATIENCE: Duration = Duration::from_millis(5);

/// A Service with one ready endpoint.
pub(crate) struct Probed {
    pub(crate) address: SocketAddr,
    /// The pod that it leads to and the slice that says so; then the other pair.
    pub(crate) versions: [(IpAddr, Value); 2],
}

/// All in seconds.
pub(crate) struct Churn {
    /// From just before the API request until a new connection reaches the new pod.
    pub(crate) lag: Samples,
    /// From the same moment until the API server's reply.
    pub(crate) write: Samples,
    pub(crate) cpu_a_minute: f64,
}

/// A flip that no connection has followed yet.
struct Flip {
    service: Probed,
    written: Instant,
    last_probe: Instant,
}

impl Flip {
    /// Close probes resolve a fast proxy. Later ones thin out, to leave a slow one its CPU.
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

/// Flips start only within `window`. The other changes go on until the last flip is followed.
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
    let (announce, flips) = mpsc::channel();
    thread::scope(|scope| {
        let follower = scope.spawn(|| prober.run(move |client| follow(&client, &flips, &release)));
        let (started, cpu_before) = (Instant::now(), usage::cpu_time(proxy));
        let mut moments = moments(started).peekable();
        let mut writes = Vec::new();
        while let Some(moment) = moments.next_if(|&moment| moment < started + window) {
            let service = if writes.len() % 2 == 0 { idle.try_recv().ok() } else { None };
            let flip = service.map(|mut service| {
                service.versions.swap(0, 1);
                (service, announce.clone())
            });
            let slice = match &flip {
                Some((service, _)) => service.versions[0].1.clone(),
                None => other_change(),
            };
            sleep_until(moment);
            // Each write has a thread, so that a slow one does not delay the next.
            writes.push(scope.spawn(move || {
                let written = Instant::now();
                if let Some((service, announce)) = flip {
                    let _ = announce.send(Flip { service, written, last_probe: written });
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
        Churn { lag: follower.join().expect("follow the flips"), write, cpu_a_minute }
    })
}

/// Random within each second, and the same for every proxy.
fn moments(start: Instant) -> impl Iterator<Item = Instant> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..).flat_map(move |second| {
        let moment = |_| start + Duration::from_secs_f64(f64::from(second) + random.f64());
        let mut moments: [_; CHANGES_A_SECOND] = std::array::from_fn(moment);
        moments.sort_unstable();
        moments
    })
}

/// Probes each flip until it shows, and then releases its Service for another.
fn follow(client: &Client, flips: &Receiver<Flip>, release: &Sender<Probed>) -> Samples {
    let (mut open, mut lags) = (Vec::<Flip>::new(), Vec::new());
    loop {
        let Some((due, position)) = open.iter().map(Flip::next_probe).zip(0..).min() else {
            let Ok(flip) = flips.recv() else { return Samples::new(lags) };
            open.push(flip);
            continue;
        };
        match flips.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(flip) => {
                open.push(flip);
                continue;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => sleep_until(due),
        }
        let Flip { service, written, last_probe } = &mut open[position];
        let sent = Instant::now();
        assert!(sent - *written < LIMIT, "{} never followed its slice", service.address);
        let arrival = client.connect(service.address, PATIENCE);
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
