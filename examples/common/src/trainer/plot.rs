use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::Curve;

/// The first is drawn wider, so that it shows under a loss that matches it.
const STROKES: [(RGBColor, u32); 2] = [(RGBColor(160, 160, 160), 4), (RGBColor(214, 84, 0), 1)];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
/// A name, and values at some steps.
type Series<'a> = (&'a str, &'a [(usize, f32)]);

/// Loss beside step time, as SVG. The axis of time is logarithmic, since the first steps also compile and tune.
pub(super) fn draw(title: &str, sides: [(&str, &Curve); 2]) -> Result<String> {
    let losses = sides.map(|it| Vec::from_iter((1..).zip(it.1.losses.iter().map(|loss| *loss as f32))));
    let times = sides.map(|it| Vec::from_iter((1..).zip(it.1.seconds.iter().map(|it| (1e3 * it).log10() as f32))));
    svg(960, |canvas| {
        let panels = canvas.titled(title, ("sans-serif", 20))?.split_evenly((1, 2));
        chart(&panels[0], "loss", &|y| format!("{y:.1}"), [0, 1].map(|nth| (sides[nth].0, &losses[nth][..])))?;
        let milliseconds = |y: &f32| format!("{:.0}", 10f32.powf(*y));
        chart(&panels[1], "milliseconds a step", &milliseconds, [0, 1].map(|nth| (sides[nth].0, &times[nth][..])))
    })
}

pub fn draw_losses(series: [Series<'_>; 2]) -> Result<String> {
    svg(640, |canvas| chart(canvas, "loss", &|y| format!("{y:.1}"), series))
}

fn svg(width: u32, draw: impl FnOnce(&Area<'_>) -> Result<()>) -> Result<String> {
    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (width, 380)).into_drawing_area();
        canvas.fill(&WHITE)?;
        draw(&canvas)?;
        canvas.present()?;
    }
    Ok(svg)
}

fn chart(panel: &Area<'_>, quantity: &str, label: &dyn Fn(&f32) -> String, series: [Series<'_>; 2]) -> Result<()> {
    let points = || series.iter().flat_map(|it| it.1);
    let range =
        points().map(|it| it.1).fold(f32::MAX, f32::min) - 0.1..points().map(|it| it.1).fold(f32::MIN, f32::max) + 0.1;
    let mut chart = ChartBuilder::on(panel)
        .margin(16)
        .x_label_area_size(36)
        .y_label_area_size(56)
        .build_cartesian_2d(0..points().map(|it| it.0).fold(0, usize::max) + 1, range)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.08))
        .x_desc("step")
        .y_desc(quantity)
        .y_label_formatter(label)
        .draw()?;
    for ((name, points), (colour, width)) in series.into_iter().zip(STROKES).filter(|it| !it.0.1.is_empty()) {
        let style = colour.stroke_width(width);
        chart
            .draw_series(LineSeries::new(points.iter().copied(), style))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
    }
    Ok(chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).background_style(WHITE).draw()?)
}
