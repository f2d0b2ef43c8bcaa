//! The figures as Markdown, and the bounds that they must keep.

use std::ops::{Index, IndexMut};

use sluice_lab::measure::figures::{size, thousands, time, times};

use crate::{shape::Shape, trial::ProxyKind};

/// Ten times the size may cost twelve times as much.
const GROWTH_OVER_LINEAR: f64 = 1.2;
const LONGEST_COMMIT: f64 = 0.2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Column {
    Start,
    Add,
    Change,
    Delete,
    Restart,
    Repair,
    Memory,
    Commit,
}

impl Column {
    const ALL: [Self; 8] = [
        Self::Start,
        Self::Add,
        Self::Change,
        Self::Delete,
        Self::Restart,
        Self::Repair,
        Self::Memory,
        Self::Commit,
    ];

    fn title(self) -> &'static str {
        match self {
            Self::Start => "Start",
            Self::Add => "Add",
            Self::Change => "Change",
            Self::Delete => "Delete",
            Self::Restart => "Restart",
            Self::Repair => "Repair",
            Self::Memory => "Peak memory",
            Self::Commit => "Longest commit",
        }
    }

    fn show(self, cell: Cell) -> String {
        let show = if self == Self::Memory { size } else { time };
        match cell {
            Cell::Is(value) => show(value),
            Cell::Over(value) if matches!(self, Self::Memory | Self::Commit) => {
                format!("> {}", show(value))
            }
            Cell::Over(limit) => format!("> {limit} s"),
            Cell::Never => "never".into(),
            Cell::Skipped => "–".into(),
        }
    }
}

/// Seconds or bytes.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Cell {
    Is(f64),
    /// The proxy was stopped at this value.
    Over(f64),
    /// The proxy lacks the feature.
    Never,
    /// The proxy was stopped in an earlier cell of the shape, or was not asked for.
    #[default]
    Skipped,
}

/// The figures of one proxy at one size.
#[derive(Default)]
pub(crate) struct Row([Cell; Column::ALL.len()]);

impl Row {
    pub(crate) fn is_complete(&self) -> bool {
        self.0.iter().all(|cell| matches!(cell, Cell::Is(_) | Cell::Never))
    }
}

impl Index<Column> for Row {
    type Output = Cell;

    fn index(&self, column: Column) -> &Cell {
        &self.0[column as usize]
    }
}

impl IndexMut<Column> for Row {
    fn index_mut(&mut self, column: Column) -> &mut Cell {
        &mut self.0[column as usize]
    }
}

/// A bound of one shape, at its largest size.
pub(crate) enum Goal {
    /// At most so many seconds.
    Within(Column, f64),
    /// The bound on growth that every cell has, but always shown.
    Growth(Column),
    RestartOverStart(f64),
}

/// Both proxies at one size.
#[derive(Default)]
pub(crate) struct Comparison {
    pub(crate) size: u32,
    /// By [`ProxyKind`].
    pub(crate) rows: [Row; 2],
}

impl Comparison {
    fn sluice(&self) -> &Row {
        &self.rows[ProxyKind::Sluice as usize]
    }
}

/// One shape, from its smallest size up.
pub(crate) struct Figures {
    pub(crate) shape: &'static Shape,
    pub(crate) sizes: Vec<Comparison>,
}

pub(crate) fn print_head(proxies: &[ProxyKind]) {
    let names = Vec::from_iter(proxies.iter().map(|it| it.name())).join(" / ");
    println!("Each cell is {names}, with objects from the lab's stub API server.");
    println!("> marks a proxy that was stopped at its time limit, and – its cells after that.\n");
    println!("| Shape | Size | {} |", Column::ALL.map(Column::title).join(" | "));
    println!("|---|---|{}", "--:|".repeat(Column::ALL.len()));
}

pub(crate) fn print_verdict(all: &[Figures]) {
    let goals = Vec::from_iter(all.iter().flat_map(Figures::goals));
    if !goals.is_empty() {
        println!("\n| Goal | sluice | At most | |\n|---|--:|--:|---|\n{}", goals.join("\n"));
    }
    let misses = Vec::from_iter(all.iter().flat_map(Figures::misses));
    match misses.len() {
        0 => println!("\nNo cell misses a bound."),
        _ => println!("\nThe cells in bold miss a bound:\n\n{}", misses.join("\n")),
    }
}

impl Figures {
    pub(crate) fn print(&self, proxies: &[ProxyKind]) {
        for (at, Comparison { size, rows }) in self.sizes.iter().enumerate() {
            let cells = Column::ALL.map(|column| {
                let shown = proxies.iter().map(|&it| column.show(rows[it as usize][column]));
                let shown = Vec::from_iter(shown).join(" / ");
                if self.faults(at, column).is_empty() { shown } else { format!("**{shown}**") }
            });
            println!("| {} | {} | {} |", self.shape.name, self.size(*size), cells.join(" | "));
        }
    }

    fn size(&self, size: u32) -> String {
        format!("{} {}", thousands(size), self.shape.unit)
    }

    fn title(&self, at: usize, column: Column) -> String {
        let size = self.size(self.sizes[at].size);
        format!("{}, {size}, {}", self.shape.name, column.title().to_lowercase())
    }

    fn misses(&self) -> Vec<String> {
        let cells = (0..self.sizes.len()).flat_map(|at| Column::ALL.map(|column| (at, column)));
        let miss = |(at, column)| {
            let faults = self.faults(at, column);
            let shown = column.show(self.sizes[at].sluice()[column]);
            let line = format!("- {}: {shown}, {}", self.title(at, column), faults.join("; "));
            (!faults.is_empty()).then_some(line)
        };
        cells.filter_map(miss).collect()
    }

    /// The bounds that sluice misses in one cell.
    fn faults(&self, at: usize, column: Column) -> Vec<String> {
        let [ours, theirs] = self.sizes[at].rows.each_ref().map(|row| row[column]);
        let mut faults = Vec::new();
        match (column, ours, theirs) {
            (Column::Commit, Cell::Is(ours) | Cell::Over(ours), _) if ours > LONGEST_COMMIT => {
                faults.push(format!("over {}", time(LONGEST_COMMIT)));
            }
            (Column::Commit, ..) | (Column::Memory, Cell::Over(_), _) => {}
            (_, Cell::Over(_), _) => faults.push("stopped at the time limit".into()),
            (_, Cell::Is(ours), Cell::Is(value) | Cell::Over(value)) if ours >= value => {
                faults.push(format!("not ahead of kube-proxy's {}", column.show(theirs)));
            }
            _ => {}
        }
        if let Some((growth, most)) = self.growth(at, column)
            && column != Column::Commit
            && growth > most
        {
            faults.push(format!("{} that of the smaller size", times(growth)));
        }
        faults
    }

    /// sluice's figure over that at the size before, and the most that this may be.
    fn growth(&self, at: usize, column: Column) -> Option<(f64, f64)> {
        let (small, large) = (&self.sizes[at.checked_sub(1)?], &self.sizes[at]);
        let most = GROWTH_OVER_LINEAR * f64::from(large.size) / f64::from(small.size);
        Some((ratio(large.sluice()[column], small.sluice()[column])?, most))
    }

    fn goals(&self) -> Vec<String> {
        let at = self.sizes.len() - 1;
        let row = self.sizes[at].sluice();
        let line = |goal: &Goal| {
            let (title, figure, show): (_, _, fn(f64) -> String) = match *goal {
                Goal::Within(column, most) => {
                    let figure = ratio(row[column], Cell::Is(1.0)).map(|it| (it, most));
                    (self.title(at, column), figure, time)
                }
                Goal::Growth(column) => {
                    let title = format!("{} over the smaller size's", self.title(at, column));
                    (title, self.growth(at, column), times)
                }
                Goal::RestartOverStart(most) => {
                    let figure = ratio(row[Column::Restart], row[Column::Start]);
                    let title = format!("{} over start", self.title(at, Column::Restart));
                    (title, figure.map(|it| (it, most)), times)
                }
            };
            let Some((figure, most)) = figure else {
                return format!("| {title} | – | | not measured |");
            };
            let verdict = if figure <= most { "met" } else { "**missed**" };
            format!("| {title} | {} | {} | {verdict} |", show(figure), show(most))
        };
        self.shape.goals.iter().map(line).collect()
    }
}

fn ratio(one: Cell, other: Cell) -> Option<f64> {
    match (one, other) {
        (Cell::Is(one), Cell::Is(other)) => Some(one / other),
        _ => None,
    }
}
