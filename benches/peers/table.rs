//! Markdown tables, printed a row at a time.

use std::borrow::Borrow;

use crate::proxy::Kind;

pub type Row = Vec<String>;

#[derive(Clone, Copy, PartialEq)]
pub struct Table {
    pub title: &'static str,
    pub columns: &'static [&'static str],
}

impl Table {
    pub fn print_head(self) {
        println!("\n## {}\n\n{}", self.title, head(self.columns));
    }

    /// `page` with these rows in place of the table that follows this one's marker. The marker is
    /// added if there is none. Targets are left out.
    pub fn put_into(self, page: &str, rows: &[Row]) -> String {
        let is_figure = |at: &usize| !matches!(self.columns[*at], "Must reach" | "Goal");
        let kept = || (0..self.columns.len()).filter(is_figure);
        let mut lines = vec![head(&Vec::from_iter(kept().map(|at| self.columns[at])))];
        lines.extend(rows.iter().map(|row| {
            let cell = |at| row.get(at).map_or("", String::as_str);
            let cells = kept().map(|at| cell(at).trim_end_matches([' ', '✓', '✗']));
            line(&Vec::from_iter(cells))
        }));
        let marker = format!("\n<!-- {} -->\n", self.title);
        let (before, after) = page.split_once(&marker).unwrap_or((page, ""));
        let after = (after.split_inclusive('\n')).skip_while(|line| line.starts_with('|'));
        let (table, after) = (lines.join("\n"), String::from_iter(after));
        format!("{before}{marker}{table}\n{after}")
    }
}

fn head(columns: &[&str]) -> String {
    format!("{}\n|{}", line(columns), "---|".repeat(columns.len()))
}

pub fn line(cells: &[impl Borrow<str>]) -> String {
    format!("| {} |", cells.join(" | "))
}

/// A title, then a cell for each proxy, with a dash for one that was not measured.
pub fn by_proxy<T>(title: &str, results: &[(Kind, T)], show: impl Fn(&T) -> String) -> Row {
    let cell = |kind| {
        results
            .iter()
            .find(|(of, _)| *of == kind)
            .map_or("–".into(), |(_, value)| show(value))
    };
    [title.to_owned()]
        .into_iter()
        .chain(Kind::ALL.map(cell))
        .collect()
}

/// One figure over all the rounds.
#[derive(Clone, Copy)]
pub struct Summary {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Summary {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: (values[last / 2] + values[last.div_ceil(2)]) / 2.0,
            least: values[0],
            most: values[last],
        }
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    Summary::of(values).median
}

pub fn verdict(target: impl std::fmt::Display, met: bool) -> String {
    format!("{target} {}", if met { "✓" } else { "✗" })
}

pub fn thousands(number: usize) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", thousands(number / 1000), number % 1000),
    }
}
