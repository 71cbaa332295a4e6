//! Markdown tables, printed a row at a time.

use crate::proxy::Kind;

pub type Row = Vec<String>;

#[derive(Clone, Copy, PartialEq)]
pub struct Table {
    pub title: &'static str,
    pub columns: &'static [&'static str],
}

impl Table {
    pub fn print_head(self) {
        println!("\n## {}\n\n| {} |", self.title, self.columns.join(" | "));
        println!("|{}", "---|".repeat(self.columns.len()));
    }
}

pub fn print_row(cells: &[String]) {
    println!("| {} |", cells.join(" | "));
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
