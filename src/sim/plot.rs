//! The results as a picture: tail latency on the left, goodput over time on the right.

use std::error::Error;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::outcome::Row;
use super::scenario::Scenario;
use crate::config::Algorithm;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn<T = ()> = Result<T, Box<dyn Error>>;

const WIDTH: u32 = 960;
const CHART_HEIGHT: u32 = 380;
const LEGEND_COLUMNS: usize = 4;
const LEGEND_LINE: u32 = 22;
const FONT: &str = "sans-serif";
const GRID: RGBColor = RGBColor(228, 228, 228);

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 7] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(60, 60, 60),
];

/// An algorithm has the same colour in every plot.
fn colour(rows: &[Row], index: usize) -> RGBColor {
    let place = |row: &Row| Algorithm::ALL.iter().position(|it| it.name() == row.name);
    let places: Option<Vec<_>> = rows.iter().map(place).collect();
    COLOURS[places.map_or(index, |places| places[index]) % COLOURS.len()]
}

/// Earlier rows are drawn wider, so that they show beside a later one with the same values.
fn pen(rows: &[Row], index: usize) -> ShapeStyle {
    colour(rows, index).stroke_width((rows.len() - index).min(5) as u32 + 1)
}

pub fn svg(scenario: &Scenario, rows: &[Row]) -> Drawn<String> {
    let mut svg = String::new();
    let height = CHART_HEIGHT + LEGEND_LINE * rows.len().div_ceil(LEGEND_COLUMNS) as u32 + 10;
    {
        let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        let (charts, below) = page.split_vertically(CHART_HEIGHT);
        let charts = charts.margin(8, 0, 0, 0);
        let charts = charts.titled(&scenario.title, (FONT, 22))?;
        let (left, right) = charts.split_horizontally(WIDTH / 2);
        tail(&left, rows)?;
        goodput(&right, scenario, rows)?;
        legend(&below, rows)?;
        page.present()?;
    }
    Ok(svg)
}

fn frame<'a, 'b, 'c>(area: &'a Area<'c>) -> ChartBuilder<'a, 'b, SVGBackend<'c>> {
    let mut builder = ChartBuilder::on(area);
    builder.margin(14).margin_right(24);
    builder.x_label_area_size(42).y_label_area_size(66);
    builder
}

fn tail(area: &Area, rows: &[Row]) -> Drawn {
    let millis = || rows.iter().flat_map(|row| &row.tail).map(|point| point.1);
    let least = millis().reduce(f64::min).unwrap_or(1.0).max(1e-6) / 1.3;
    let most = millis().fold(least * 4.0, f64::max) * 1.3;
    let decades = (-6..9).map(|power| 10f64.powi(power));
    let marks = decades.flat_map(|decade| [decade, 2.0 * decade, 5.0 * decade]);
    let marks = marks.filter(|mark| (least..most).contains(mark)).collect();
    let one_in = (2.0..1000.0).log_scale();
    let one_in = one_in.with_key_points(vec![2.0, 10.0, 100.0, 1000.0]);
    let millis = (least..most).log_scale().with_key_points(marks);
    let mut chart = frame(area).build_cartesian_2d(one_in, millis)?;
    chart
        .configure_mesh()
        .bold_line_style(GRID)
        .light_line_style(TRANSPARENT)
        .label_style((FONT, 15))
        .x_label_formatter(&|one_in| format!("p{}", (100.0 - 100.0 / one_in) as f32))
        .y_label_formatter(&|millis| (*millis as f32).to_string())
        .x_desc("percentile of the replies that came in time")
        .y_desc("latency, ms")
        .draw()?;
    for (index, row) in rows.iter().enumerate() {
        chart.draw_series(LineSeries::new(row.tail.clone(), pen(rows, index)))?;
    }
    Ok(())
}

fn goodput(area: &Area, scenario: &Scenario, rows: &[Row]) -> Drawn {
    let rates = rows.iter().flat_map(|row| &row.timeline);
    let most = rates.map(|point| point.1).fold(1.0, f64::max) * 1.1;
    let start = scenario.warm_up.as_secs_f64();
    let seconds = start..start + scenario.duration.as_secs_f64();
    let mut chart = frame(area).build_cartesian_2d(seconds, -0.03 * most..most)?;
    let plain = |number: &f64| (*number as f32).to_string();
    chart
        .configure_mesh()
        .bold_line_style(GRID)
        .light_line_style(TRANSPARENT)
        .label_style((FONT, 15))
        .x_labels(8)
        .y_labels(8)
        .x_label_formatter(&plain)
        .y_label_formatter(&plain)
        .x_desc("time, s")
        .y_desc("replies in time, a second")
        .draw()?;
    for (index, row) in rows.iter().enumerate() {
        chart.draw_series(LineSeries::new(row.timeline.clone(), pen(rows, index)))?;
    }
    Ok(())
}

fn legend(area: &Area, rows: &[Row]) -> Drawn {
    for (index, row) in rows.iter().enumerate() {
        let x = 80 + (index % LEGEND_COLUMNS) as i32 * 215;
        let y = 10 + (index / LEGEND_COLUMNS) as i32 * LEGEND_LINE as i32;
        let line = PathElement::new([(x, y), (x + 26, y)], colour(rows, index).stroke_width(4));
        area.draw(&line)?;
        area.draw(&Text::new(row.name.as_str(), (x + 34, y - 6), (FONT, 17)))?;
    }
    Ok(())
}
