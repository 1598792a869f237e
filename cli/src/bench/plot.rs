//! The figures of one run, as a plot.

use anyhow::Result;
use plotters::prelude::*;

use super::report::{Report, size_label};
use crate::palette::COLOURS;

/// One panel for each operation: time against size, on a logarithmic scale.
pub fn svg(report: &Report) -> Result<String> {
    let times = || report.cases.iter().flat_map(|case| &case.figures).map(|figure| figure.microseconds);
    let range = times().fold(1e9, f64::min) / 1.5..times().fold(1e-3, f64::max) * 1.5;
    let label = |&index: &usize| report.sizes.get(index).map(|&bytes| size_label(bytes)).unwrap_or_default();
    let mut text = String::new();
    {
        let page = SVGBackend::with_string(&mut text, (1000, 440)).into_drawing_area();
        page.fill(&WHITE)?;
        let panels = page.split_evenly((1, 2));
        // Without figures there is no range to draw an axis for.
        let operations = if report.cases.is_empty() { &[][..] } else { &report.operations };
        for (panel, &operation) in panels.iter().zip(operations) {
            let mut chart = ChartBuilder::on(panel)
                .caption(operation.title(), ("sans-serif", 18))
                .margin(12)
                .margin_right(32)
                .x_label_area_size(30)
                .y_label_area_size(70)
                .build_cartesian_2d(0..(report.sizes.len() - 1).max(1), range.clone().log_scale())?;
            chart
                .configure_mesh()
                .light_line_style(TRANSPARENT)
                .label_style(("sans-serif", 15))
                .x_label_formatter(&label)
                .y_label_formatter(&|time| time.to_string())
                .y_desc("microseconds (lower is faster)")
                .draw()?;
            for (case, colour) in report.cases.iter().zip(COLOURS.iter().cycle()) {
                let (points, style) =
                    (case.figures_of(operation).map(|f| f.microseconds), colour.stroke_width(2));
                chart
                    .draw_series(LineSeries::new(points.enumerate(), style).point_size(2))?
                    .label(&case.name)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
            }
            let mut legend = chart.configure_series_labels();
            // It has no background, which with a long name would hide the curves.
            legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 15));
            legend.draw()?;
        }
        page.present()?;
    }
    Ok(text)
}
