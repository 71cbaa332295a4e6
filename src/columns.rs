//! Text in columns, for a terminal.

use unicode_width::UnicodeWidthStr;

const GAP: usize = 2;

/// A line for each row, with no space at its end. The rows have equally many cells.
pub fn align(
    rows: &[Vec<String>],
    is_right_aligned: impl Fn(usize) -> bool,
) -> impl Iterator<Item = String> {
    let mut widths = vec![0; rows.first().map_or(0, Vec::len)];
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[column] = widths[column].max(cell.width());
    }
    let length = widths.iter().map(|width| width + GAP).sum();
    rows.iter().map(move |row| {
        let mut line = String::with_capacity(length);
        for (column, cell) in row.iter().enumerate() {
            let room = widths[column] - cell.width();
            let before = if is_right_aligned(column) { room } else { 0 };
            line.extend(std::iter::repeat_n(' ', before));
            line.push_str(cell);
            line.extend(std::iter::repeat_n(' ', room - before + GAP));
        }
        line.truncate(line.trim_end().len());
        line
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wide_character_takes_two_places() {
        let rows = [["東京", "1", "x"], ["a", "100", ""]].map(|row| row.map(String::from).into());
        let lines = Vec::from_iter(align(&rows, |column| column == 1));
        assert_eq!(lines, ["東京    1  x", "a     100"]);
    }
}
