//! The answers as aligned text.

use std::fmt::{Display, Write};

use sluice_model::Policy;
use sluice_model::explain::{Client, Conflict, Explanation, Fate, Route, Stray, Verdict};

use crate::commands::output;
use crate::serve::inspect::status::{Daemon, Status};
use crate::serve::inspect::view::Explained;

/// The values are ANSI's.
#[derive(Clone, Copy)]
enum Tone {
    Plain = 0,
    Bold = 1,
    Faint = 2,
    Bad = 31,
    Good = 32,
    Wary = 33,
}

pub(super) struct Page {
    pub(super) text: String,
    coloured: bool,
}

impl Page {
    pub(super) fn for_stdout() -> Self {
        Self { text: String::new(), coloured: output::is_coloured() }
    }

    fn row(&mut self, label: &str, tone: Tone, value: impl Display) {
        // Text from objects must not steer the terminal.
        let value = value.to_string().replace(char::is_control, "\u{fffd}");
        _ = match self.coloured {
            true => writeln!(self.text, "{label:<15}\x1b[{}m{value}\x1b[0m", tone as u8),
            false => writeln!(self.text, "{label:<15}{value}"),
        };
    }

    pub(super) fn explain(&mut self, answer: &Explained) {
        for (index, frontend) in answer.frontends.iter().enumerate() {
            self.text.extend((index > 0).then_some('\n'));
            self.frontend(frontend);
        }
        answer.no_frontend.iter().for_each(|stray| self.stray(stray));
        if !self.text.is_empty() && (answer.outdated || !answer.conflicts.is_empty()) {
            self.text.push('\n');
        }
        for Conflict { address, protocol, winner, loser, reason } in &answer.conflicts {
            let text = format!("{address}/{protocol} goes to {winner}, not {loser}: {reason}");
            self.row("Conflict", Tone::Wary, text);
        }
        if answer.outdated {
            let text = "the kernel refuses the Service's latest rules; see the log";
            self.row("Outdated", Tone::Bad, text);
        }
    }

    fn stray(&mut self, it: &Stray) {
        self.row(
            "No frontend",
            Tone::Bold,
            format!("{}/{}: {}", it.address, it.protocol, it.reason),
        );
        for route in &it.routes {
            let (tone, verdict) = match route.verdict {
                Fate::Pass => (Tone::Plain, "left alone"),
                Fate::Redirect => (Tone::Plain, "redirected to the drain gate"),
                Fate::Reject => (Tone::Bad, "rejected"),
                Fate::Drop => (Tone::Bad, "dropped"),
            };
            self.row(label(route.client), tone, format!("{verdict}; {}", route.reason));
        }
    }

    fn frontend(&mut self, it: &Explanation) {
        let colon = if it.port_name.is_empty() { "" } else { ":" };
        self.row("Service", Tone::Bold, format!("{}{colon}{}", it.service, it.port_name));
        self.row("Frontend", Tone::Bold, format!("{} {}/{}", it.kind, it.address, it.protocol));
        if it.relayed {
            self.row("Relayed", Tone::Plain, "by sluice itself, not by the kernel");
        }
        if let Some(ranges) = &it.source_ranges {
            let list = Vec::from_iter(ranges.iter().map(ToString::to_string)).join(", ");
            self.row("Open only to", Tone::Wary, if list.is_empty() { "nobody" } else { &list });
        }
        if let Some(seconds) = it.affinity_seconds {
            self.row("Affinity", Tone::Plain, format!("ClientIP, for {seconds} s"));
        }
        if let Some(check) = &it.health_check {
            let (tone, code) = if check.healthy { (Tone::Good, 200) } else { (Tone::Bad, 503) };
            let (port, ready) = (check.port, check.local_endpoints);
            self.row(
                "Health port",
                tone,
                format!("{port} says {code}: {ready} ready on this node"),
            );
        }
        it.routes.iter().for_each(|route| self.route(route));
    }

    fn route(&mut self, route: &Route) {
        let (tone, verdict) = match route.verdict {
            Verdict::Forward if route.masquerade => (Tone::Good, "forwarded, masqueraded"),
            Verdict::Forward => (Tone::Good, "forwarded, source kept"),
            Verdict::Reject => (Tone::Bad, "rejected"),
            Verdict::Drop => (Tone::Bad, "dropped"),
        };
        let summary = format!("{verdict}; policy {:?}; {}", route.policy, route.reason);
        self.row(label(route.client), tone, summary);
        let width = route.endpoints.iter().map(|it| it.address.to_string().len()).max();
        for it in &route.endpoints {
            let (label, tone) =
                if it.used { ("  in use", Tone::Plain) } else { ("  left out", Tone::Faint) };
            self.row(label, tone, format!("{:1$}  {2}", it.address, width.unwrap_or(0), it.reason));
        }
    }

    pub(super) fn status(&mut self, status: &Status) {
        status.daemon.iter().for_each(|daemon| self.daemon(daemon));
        self.row("Services", Tone::Plain, status.services);
        self.row("Ports", Tone::Plain, status.ports);
        self.row("Endpoints", Tone::Plain, status.endpoints);
        for (label, ports) in
            [("On fallback", &status.on_fallback), ("No endpoints", &status.without_endpoints)]
        {
            self.row(label, Tone::Plain, ports.len());
            let width = ports.iter().map(|it| it.service.len()).max().unwrap_or(0);
            for it in ports {
                let scope = if it.policy == Policy::Local { "  on this node" } else { "" };
                let port = format!("{:>5}/{:<4}  {}", it.port, it.protocol, it.family);
                self.row("", Tone::Wary, format!("{:width$}  {port}{scope}", it.service));
            }
        }
        self.row("Problems", Tone::Plain, status.problems.len());
        for it in &status.problems {
            self.row("", Tone::Bad, format!("{}: {}", it.object, it.message));
        }
    }

    fn daemon(&mut self, daemon: &Daemon) {
        match daemon.behind_since {
            _ if daemon.in_sync => self.row("In sync", Tone::Good, "yes"),
            Some(since) => self.row("In sync", Tone::Bad, format!("no, since {since:.0}")),
            None => self.row("In sync", Tone::Bad, "no"),
        }
        if daemon.standing_by {
            self.row("Standing by", Tone::Wary, "another instance on this node writes the rules");
        }
        let last = daemon.last_sync.map_or("never".into(), |at| format!("{at:.0}"));
        self.row("Last sync", Tone::Plain, last);
        if daemon.refused_services > 0 {
            let count = daemon.refused_services;
            self.row(
                "Set aside",
                Tone::Bad,
                format!("{count} that the kernel refuses; see the log"),
            );
        }
        daemon.refused.iter().for_each(|service| self.row("", Tone::Bad, service));
        self.row("Gates held", Tone::Plain, daemon.held_gates);
        for gate in &daemon.gates {
            let pod = gate.pod.as_deref().unwrap_or("the pod");
            self.row("", Tone::Wary, format!("{pod} at {}, since {:.0}", gate.address, gate.since));
            gate.held_by.iter().for_each(|hold| self.row("", Tone::Plain, format!("  {hold}")));
        }
    }
}

fn label(client: Client) -> &'static str {
    match client {
        Client::Pod => "From a pod",
        Client::Node => "From the node",
        Client::Outside => "From outside",
    }
}
