//! The status report for a terminal.

use anstyle::{AnsiColor, Style};

use super::Status;
use super::cells::{Mark, Row, by_urgency, columns};
use super::format::{Tone, printable};
use crate::columns::align;

const PLAIN: Style = Style::new();
const BOLD: Style = PLAIN.bold();

/// The most routes, failures or certificates that are listed. `--json` has the others.
const MAX_ROWS: usize = 20;

impl Status {
    /// Has ANSI colours, which `anstream` strips where they are not wanted.
    pub fn table(&self) -> String {
        let mut lines = vec![format!("{} {}", paint(BOLD, "evenkeel"), self.summary())];
        let troubles = self.troubles().into_iter();
        lines.extend(troubles.map(|(tone, text)| paint(colour(tone), &text)));
        lines.extend(section(by_urgency(&self.frontends), usize::MAX));
        lines.extend(section(self.routes(), MAX_ROWS));
        for pool in self.pools_by_urgency() {
            let (name, (tone, health)) = (paint(BOLD, &pool.name), pool.health());
            let health = paint(colour(tone), &health);
            let summary = printable(&pool.summary());
            lines.push(format!("\npool {name}: {health}, {summary}"));
            lines.extend(pool.warnings().map(|it| paint(colour(Tone::Bad), &it)));
            lines.extend(grid(&by_urgency(&pool.backends)));
        }
        lines.extend(section(by_urgency(&self.failures), MAX_ROWS));
        lines.extend(section(by_urgency(&self.certificates), MAX_ROWS));
        lines.extend(section(by_urgency(&self.acme), usize::MAX));
        if let Some(cluster) = &self.cluster {
            let (name, summary) = (paint(BOLD, &cluster.name), printable(&cluster.summary()));
            lines.push(format!("\ncluster {name}: {summary}"));
            lines.extend(grid(&by_urgency(&cluster.instances)));
        }
        lines.join("\n")
    }
}

/// A table of its own, unless there are no rows.
fn section<R: Row>(rows: Vec<&R>, most: usize) -> Vec<String> {
    let (shown, hidden) = rows.split_at(most.min(rows.len()));
    let mut lines = grid(shown);
    if !shown.is_empty() {
        lines.insert(0, String::new());
    }
    if !hidden.is_empty() {
        lines.push(format!("  and {} more, which --json lists", hidden.len()));
    }
    lines
}

fn grid<R: Row>(rows: &[&R]) -> Vec<String> {
    if rows.is_empty() {
        return Vec::new();
    }
    let mut columns = columns(rows);
    columns.retain(|it| !matches!(it.mark, Mark::Graph(_)));
    let mut cells = vec![Vec::from_iter(
        columns.iter().map(|it| it.title.to_uppercase()),
    )];
    for row in rows {
        cells.push(Vec::from_iter(
            columns.iter().map(|it| printable(&(it.cell)(row))),
        ));
    }
    // Only trouble has a colour, so that it stands out.
    let styles = rows.iter().map(|row| match row.tone() {
        Tone::Good => PLAIN,
        tone => colour(tone),
    });
    let lines = align(&cells, |column| columns[column].is_number);
    let styled = lines.zip([PLAIN.dimmed()].into_iter().chain(styles));
    Vec::from_iter(styled.map(|(line, style)| format!("{style}  {line}{style:#}")))
}

fn colour(tone: Tone) -> Style {
    match tone {
        Tone::Bad => AnsiColor::Red.on_default(),
        Tone::Warning => AnsiColor::Yellow.on_default(),
        Tone::Good => AnsiColor::Green.on_default(),
    }
}

fn paint(style: Style, text: &str) -> String {
    format!("{style}{}{style:#}", printable(text))
}
