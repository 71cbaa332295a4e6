//! Looking values up in a scrape.

/// The text of `/metrics`.
///
/// A selector is written as in PromQL, with or without the `evenkeel_` prefix:
/// `requests_total{code="200"}`. Labels that it leaves out may have any value.
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the matching series, if there are any.
    pub fn get(&self, selector: &str) -> Option<f64> {
        let (name, wanted) = series(selector);
        let samples = self.0.lines().filter(|line| !line.starts_with('#'));
        samples
            .filter_map(|line| {
                let (found, value) = line.rsplit_once(' ')?;
                let (found, labels) = series(found);
                let matches = found == name && wanted.iter().all(|label| labels.contains(label));
                matches.then(|| value.parse::<f64>().unwrap())
            })
            .reduce(|sum, value| sum + value)
    }

    /// Like `get`, for a counter that may not appear until it has counted.
    pub fn count(&self, selector: &str) -> u64 {
        self.get(selector).unwrap_or(0.0) as u64
    }
}

fn series(text: &str) -> (&str, Vec<&str>) {
    let text = text.strip_prefix("evenkeel_").unwrap_or(text);
    match text.trim_end_matches('}').split_once('{') {
        Some((name, labels)) => (name, labels.split(',').map(str::trim).collect()),
        None => (text, Vec::new()),
    }
}
