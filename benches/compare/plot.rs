use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

const ROW_PIXELS: u32 = 18;

/// One bar for each speed-up, from the line of stock Burn's speed. The axis is logarithmic.
pub fn draw(path: &Path, device: &str, speedups: &[(String, f64)]) -> Result<()> {
    let canvas = SVGBackend::new(path, (960, 90 + ROW_PIXELS * speedups.len() as u32)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let doublings = || speedups.iter().map(|(_, speedup)| speedup.log2());
    let range = doublings().fold(0.0, f64::min) - 0.1..doublings().fold(0.0, f64::max).ceil() + 0.5;
    let last = speedups.len() as i32 - 1;
    let mut chart = ChartBuilder::on(&canvas)
        .caption(format!("Speed as a multiple of stock Burn's on {device}"), ("sans-serif", 18))
        .margin(12)
        .x_label_area_size(24)
        .y_label_area_size(380)
        .build_cartesian_2d(range.clone(), (0..last).into_segmented())?;
    let name = |row: &SegmentValue<i32>| match row {
        SegmentValue::CenterOf(row) => speedups.get((last - row) as usize).map(|it| it.0.clone()).unwrap_or_default(),
        _ => String::new(),
    };
    chart
        .configure_mesh()
        .disable_y_mesh()
        .light_line_style(TRANSPARENT)
        .x_labels(range.end as usize + 2)
        .x_label_formatter(&|doublings| format!("{:.1}x", doublings.exp2()))
        .y_labels(speedups.len())
        .y_label_formatter(&name)
        .draw()?;
    for (row, (_, speedup)) in (0..=last).rev().zip(speedups) {
        let corners = [(0.0, SegmentValue::Exact(row)), (speedup.log2(), SegmentValue::Exact(row + 1))];
        let mut bar = Rectangle::new(corners, RGBColor(214, 84, 0).filled());
        bar.set_margin(3, 3, 0, 0);
        chart.draw_series([bar])?;
        let figure = Text::new(format!("{speedup:.2}"), (4, -5), ("sans-serif", 12));
        chart.draw_series([EmptyElement::at((speedup.log2().max(0.0), SegmentValue::CenterOf(row))) + figure])?;
    }
    Ok(canvas.present()?)
}
