use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::Curve;

/// The first is drawn wider, so that it shows under a loss that matches it.
const STROKES: [(RGBColor, u32); 2] = [(RGBColor(160, 160, 160), 4), (RGBColor(214, 84, 0), 1)];

/// Loss beside step time, as SVG. The axis of time is logarithmic, since the first steps also compile and tune.
pub fn draw(title: &str, sides: [(&str, &Curve); 2]) -> Result<String> {
    let mut svg = String::new();
    draw_on(SVGBackend::with_string(&mut svg, (960, 380)).into_drawing_area(), title, sides)?;
    Ok(svg)
}

fn draw_on(canvas: DrawingArea<SVGBackend<'_>, Shift>, title: &str, sides: [(&str, &Curve); 2]) -> Result<()> {
    canvas.fill(&WHITE)?;
    let panels = canvas.titled(title, ("sans-serif", 20))?.split_evenly((1, 2));
    for (panel, is_time) in panels.iter().zip([false, true]) {
        let values = sides.map(|(_, curve)| match is_time {
            true => curve.seconds.iter().map(|seconds| (1e3 * seconds).log10()).collect(),
            false => curve.losses.clone(),
        });
        let all = || values.iter().flatten().copied();
        let range = all().fold(f64::MAX, f64::min) - 0.1..all().fold(f64::MIN, f64::max) + 0.1;
        let mut chart = ChartBuilder::on(panel)
            .margin(16)
            .x_label_area_size(36)
            .y_label_area_size(56)
            .build_cartesian_2d(0..values[0].len() + 1, range)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.08))
            .x_desc("step")
            .y_desc(if is_time { "milliseconds a step" } else { "loss" })
            .y_label_formatter(&|y| if is_time { format!("{:.0}", 10f64.powf(*y)) } else { format!("{y:.1}") })
            .draw()?;
        for (((name, _), values), (colour, width)) in sides.into_iter().zip(&values).zip(STROKES) {
            let style = colour.stroke_width(width);
            chart
                .draw_series(LineSeries::new((1..).zip(values.iter().copied()), style))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
        }
        chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).background_style(WHITE).draw()?;
    }
    Ok(canvas.present()?)
}
