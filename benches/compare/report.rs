//! The figures of one size, as Markdown.

use std::{fmt, time::Duration};

use sluice_lab::Population;
use sluice_lab::measure::figures::{digits, size, time, times};

use crate::{
    churn::CHANGES_A_SECOND,
    connections::Connections,
    listing::Listing,
    samples::Samples,
    trial::{ProxyVariant, Trial},
};

pub(crate) struct Comparison {
    pub(crate) population: Population,
    pub(crate) window: Duration,
    pub(crate) listings: [Listing; 3],
    pub(crate) trials: Vec<Trial>,
}

/// A measurement for which a lower value is better.
pub(crate) struct Cost {
    pub(crate) title: &'static str,
    pub(crate) of: fn(&Trial) -> f64,
    pub(crate) show: fn(f64) -> String,
    /// What a run at 5,000 x 10 must reach, and the long-term aim.
    goals: [Goal; 2],
}

#[derive(Clone, Copy)]
enum Goal {
    /// Over kube-proxy on its defaults.
    Gain(f64),
    TimesListing(f64),
    SecondsOverWrite(f64),
}

pub(crate) const COSTS: [Cost; 5] = [
    Cost {
        title: "Start until Services answer",
        of: |trial| trial.start,
        show: time,
        goals: [Goal::TimesListing(1.8), Goal::TimesListing(1.5)],
    },
    Cost {
        title: "Slice write to new flow, median",
        of: |trial| trial.churn.lag.median(),
        show: time,
        goals: [Goal::SecondsOverWrite(0.0007), Goal::SecondsOverWrite(0.0005)],
    },
    Cost {
        title: "Slice write to new flow, p99",
        of: |trial| trial.churn.lag.percentile(99),
        show: time,
        goals: [Goal::Gain(100.0), Goal::Gain(300.0)],
    },
    Cost {
        title: "CPU time a minute",
        of: |trial| trial.churn.cpu_a_minute,
        show: time,
        goals: [Goal::Gain(100.0), Goal::Gain(150.0)],
    },
    Cost {
        title: "Peak memory",
        of: |trial| trial.peak_memory as f64,
        show: size,
        goals: [Goal::Gain(35.0), Goal::Gain(40.0)],
    },
];

impl Comparison {
    fn trial(&self, variant: ProxyVariant) -> Option<&Trial> {
        self.trials.iter().find(|trial| trial.variant == variant)
    }

    /// sluice, and kube-proxy on its defaults.
    fn sluice_and_kube_proxy(&self) -> Option<(&Trial, &Trial)> {
        self.trial(ProxyVariant::Sluice).zip(self.trial(ProxyVariant::KubeProxy))
    }

    /// How many times less than `peer` sluice costs.
    pub(crate) fn gain(&self, cost: &Cost, peer: ProxyVariant) -> Option<f64> {
        Some((cost.of)(self.trial(peer)?) / (cost.of)(self.trial(ProxyVariant::Sluice)?))
    }

    /// The columns "Gain", "Must reach" and "Aim".
    fn judge_cost(&self, cost: &Cost) -> [String; 3] {
        let gains =
            [ProxyVariant::KubeProxy, ProxyVariant::KubeProxyEager].map(|it| self.gain(cost, it));
        let shown = Vec::from_iter(gains.iter().flatten().map(|&gain| times(gain))).join(" / ");
        let has_goals = (self.population.services, self.population.endpoints) == (5000, 10);
        let judge = |goal| {
            let sluice = self.trial(ProxyVariant::Sluice).filter(|_| has_goals)?;
            let (goal, most) = match goal {
                Goal::Gain(goal) => return Some(verdict(&format!("{goal}x"), gains[0]? >= goal)),
                Goal::TimesListing(factor) => {
                    (format!("{factor}x listing"), factor * sluice.listing)
                }
                Goal::SecondsOverWrite(extra) => {
                    (format!("write + {}", time(extra)), sluice.churn.write.median() + extra)
                }
            };
            Some(verdict(&format!("{goal} = {}", time(most)), (cost.of)(sluice) <= most))
        };
        let [must_reach, aim] = cost.goals.map(|goal| judge(goal).unwrap_or_default());
        [shown, must_reach, aim]
    }

    /// The same columns for a figure that need only be level with kube-proxy's.
    fn judge_noisy(&self, of: fn(&Connections) -> &[f64], better: Better) -> [String; 3] {
        let Some((sluice, peer)) = self.sluice_and_kube_proxy() else { return Default::default() };
        let rounds = of(&sluice.connections).iter().zip(of(&peer.connections));
        let gains = Samples::new(rounds.map(|(sluice, peer)| match better {
            Better::Less => peer / sluice,
            Better::More => sluice / peer,
        }));
        let (lead, noise) = (gains.median() - 1.0, gains.noise());
        let gain = format!("{} ± {:.0}%", times(gains.median()), 100.0 * noise);
        [gain, verdict("no slower", lead >= -noise), verdict("faster", lead > noise)]
    }

    /// What `--service-metrics` adds, if sluice ran with it and without.
    fn cost_of_counting(&self) -> Option<String> {
        let (plain, counting) =
            (self.trial(ProxyVariant::Sluice)?, self.trial(ProxyVariant::SluiceCounting)?);
        let rounds = counting.connections.round_trip.iter().zip(&plain.connections.round_trip);
        let ratios = Samples::new(rounds.map(|(counting, plain)| counting / plain));
        let (seconds, bytes) = counting.scrape?;
        Some(format!(
            "Counting makes the first packet's round trip {} ± {:.0}%. A scrape has {} kB and takes {}.",
            times(ratios.median()),
            100.0 * ratios.noise(),
            bytes / 1000,
            time(seconds)
        ))
    }

    fn row(&self, title: &str, cell: impl Fn(&Trial) -> String, judged: [String; 3]) -> String {
        let cells = Vec::from_iter(self.trials.iter().map(cell).chain(judged));
        format!("| {title} | {} |", cells.join(" | "))
    }

    fn noisy_row(
        &self,
        title: &str,
        of: fn(&Connections) -> &[f64],
        show: fn(f64) -> String,
        better: Better,
    ) -> String {
        let cell = |trial: &Trial| show(Samples::new(of(&trial.connections).to_vec()).median());
        self.row(title, cell, self.judge_noisy(of, better))
    }
}

#[derive(Clone, Copy)]
enum Better {
    Less,
    More,
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = format!("{}, {CHANGES_A_SECOND} slice changes a second", self.population);
        let columns = ["Gain", "Must reach", "Aim"].map(String::from);
        writeln!(f, "{}", self.row(&title, |trial| trial.variant.name().into(), columns))?;
        writeln!(f, "|---|{}---|---|", "--:|".repeat(self.trials.len() + 1))?;
        for cost in &COSTS {
            let cell = |trial: &Trial| {
                let value = (cost.of)(trial);
                assert!(value > 0.0, "{}: not measured for {}", cost.title, trial.variant.name());
                (cost.show)(value)
            };
            writeln!(f, "{}", self.row(cost.title, cell, self.judge_cost(cost)))?;
        }
        let plain = |title, cell: fn(&Trial) -> String| self.row(title, cell, Default::default());
        for row in [
            self.noisy_row("First packet's round trip", |it| &it.round_trip, time, Better::Less),
            self.noisy_row("… direct to a pod", |it| &it.direct_round_trip, time, Better::Less),
            self.noisy_row("Connections a second", |it| &it.per_second, digits, Better::More),
            plain("Listing the objects before each start", |trial| time(trial.listing)),
            plain("API server's CPU time for the start", |trial| {
                time(trial.start_load.cpu_time.as_secs_f64())
            }),
            plain("Bytes that it sends for the start", |trial| size(trial.start_load.bytes as f64)),
            plain("API write, median", |trial| time(trial.churn.write.median())),
            plain("API write, p99", |trial| time(trial.churn.write.percentile(99))),
            plain("Slice writes timed by packets", |trial| trial.churn.lag.count().to_string()),
        ] {
            writeln!(f, "{row}")?;
        }
        writeln!(f, "\nThe churn lasts {:?}.", self.window)?;
        self.cost_of_counting().map_or(Ok(()), |cost| writeln!(f, "{cost}"))?;
        writeln!(f, "Gains are over each kube-proxy in turn; goals are against its defaults.")?;
        writeln!(f, "± is half the range between the quartiles of the rounds.")?;

        writeln!(f, "\n| Encoding | Bytes | The server's CPU time | Time to fetch |")?;
        writeln!(f, "|---|--:|--:|--:|")?;
        for listing in &self.listings {
            let Listing { encoding, seconds, server_seconds, bytes } = *listing;
            let cells = [size(bytes), time(server_seconds), time(seconds)];
            writeln!(f, "| {encoding} | {} |", cells.join(" | "))?;
        }
        Ok(())
    }
}

fn verdict(goal: &str, met: bool) -> String {
    format!("{goal}: {}", if met { "met" } else { "**missed**" })
}
