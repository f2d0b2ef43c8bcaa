//! The chart for the README: a group of bars for each cost, each group on a linear scale of its own.

use sluice_lab::measure::figures::times;

use crate::{
    churn::CHANGES_A_SECOND,
    report::{COSTS, Comparison},
    trial::ProxyVariant,
};

const WIDTH: usize = 760;
const MARGIN: usize = 24;
const BARS_LEFT: usize = 200;
const LONGEST_BAR: f64 = 460.0;
const LINE: usize = 20;

/// The chart has a background of its own, since the page's theme need not be the browser's.
const STYLE: &str = "text { font-family: system-ui, Helvetica, Arial, sans-serif; fill: #1f2328 }
.card { fill: #ffffff; stroke: #d1d9e0 } .sluice { fill: #0969da } .peer { fill: #9198a1 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .card { fill: #0d1117; stroke: #3d444d }
  .sluice { fill: #4493f8 } .peer { fill: #656c76 }
}";

pub(crate) fn draw(comparison: &Comparison) -> String {
    let title = format!(
        "{} endpoints, {CHANGES_A_SECOND} slice changes a second. Shorter is better.",
        comparison.population.to_string().replace(" x ", " Services × "),
    );
    let mut y = MARGIN + 12;
    let mut shapes = vec![text(MARGIN, y, r#"font-size="15""#, &title)];
    for cost in &COSTS {
        y += LINE + 14;
        shapes.push(text(MARGIN, y, r#"font-weight="bold""#, cost.title));
        let gain = comparison.gain(cost, ProxyVariant::KubeProxy).filter(|&gain| gain > 1.0);
        let most = comparison.trials.iter().map(cost.of).fold(0.0, f64::max);
        for trial in &comparison.trials {
            y += LINE;
            let value = (cost.of)(trial);
            let length = (value / most * LONGEST_BAR).round().max(1.0) as usize;
            let (mut label, mut class, mut emphasis) = ((cost.show)(value), "peer", "");
            if trial.variant == ProxyVariant::Sluice {
                (class, emphasis) = ("sluice", r#"class="sluice" font-weight="bold""#);
                // Beside a long bar there is no room.
                let gain = gain.filter(|_| value < 0.8 * most);
                label.extend(gain.map(|gain| format!(", {} less", times(gain))));
            }
            let top = y - 12;
            shapes.extend([
                text(MARGIN, y, "", trial.variant.name()),
                format!(
                    r#"<rect class="{class}" x="{BARS_LEFT}" y="{top}" width="{length}" height="14"/>"#
                ),
                text(BARS_LEFT + length + 8, y, emphasis, &label),
            ]);
        }
    }
    let height = y + MARGIN;
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-size="13" role="img">
<title>{title}</title>
<style>{STYLE}</style>
<rect class="card" x="0.5" y="0.5" width="{}" height="{}" rx="6"/>
{}
</svg>
"#,
        WIDTH - 1,
        height - 1,
        shapes.join("\n"),
    )
}

fn text(x: usize, y: usize, attributes: &str, content: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" {attributes}>{content}</text>"#)
}
