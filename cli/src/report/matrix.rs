//! Draws a job's traffic, with a row for each sender and a column for each receiver.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use putlane_core::base::lanes::LaneId;

use super::job::{Job, Party, bytes_label};
use crate::palette::COLOURS;

const GRID: i32 = 640;
const MARGIN: i32 = 150;
/// So many labels fit along a side, and so many cells hold their figures.
const MOST_LABELS: usize = 32;
const MOST_WITH_FIGURES: usize = 8;

pub fn svg(job: &Job) -> Result<String> {
    // Each cell has its bytes, and the lane that carried the most of them.
    let mut cells = BTreeMap::<_, (u64, (u64, &str))>::new();
    for (sender, peer, lane, traffic) in job.links() {
        let (bytes, chief) = cells.entry([sender, peer]).or_default();
        (*bytes, *chief) = (bytes.saturating_add(traffic.bytes), (*chief).max((traffic.bytes, lane)));
    }
    let parties = BTreeSet::from_iter(cells.keys().flatten().copied().chain(job.processes.keys()));
    let parties = Vec::from_iter(parties);
    let edge = |index: usize| MARGIN + (index as i64 * i64::from(GRID) / parties.len() as i64) as i32;
    let middle = |index: usize| (edge(index) + edge(index + 1)) / 2;
    let most = cells.values().map(|&(bytes, _)| bytes).max().unwrap_or(0);
    let colour =
        |lane: &str| LaneId::ALL.iter().position(|id| id.name() == lane).map_or(BLACK, |at| COLOURS[2 + at]);
    let font = |place| TextStyle::from(("sans-serif", 16).into_font()).pos(Pos::new(place, VPos::Center));
    let mut text = String::new();
    {
        let side = (MARGIN + GRID + 20) as u32;
        let page = SVGBackend::with_string(&mut text, (side, side + 30)).into_drawing_area();
        page.fill(&WHITE)?;
        for (pair, &(bytes, (_, lane))) in &cells {
            let [row, column] = pair.map(|party| parties.binary_search(&party).unwrap_or(0));
            let corners = [(edge(column), edge(row)), (edge(column + 1), edge(row + 1))];
            let shade = 0.2 + 0.7 * bytes as f64 / most.max(1) as f64;
            page.draw(&Rectangle::new(corners, colour(lane).mix(shade).filled()))?;
            if parties.len() <= MOST_WITH_FIGURES {
                page.draw_text(&bytes_label(bytes), &font(HPos::Center), (middle(column), middle(row)))?;
            }
        }
        page.draw(&Rectangle::new([(MARGIN, MARGIN), (MARGIN + GRID, MARGIN + GRID)], COLOURS[1]))?;
        for (index, &party) in parties.iter().enumerate().step_by(parties.len().div_ceil(MOST_LABELS)) {
            let (name, upright) =
                (Party::list([party]), font(HPos::Left).transform(FontTransform::Rotate270));
            page.draw_text(&name, &font(HPos::Right), (MARGIN - 8, middle(index)))?;
            page.draw_text(&name, &upright, (middle(index), MARGIN - 8))?;
        }
        let caption = format!("Each row sends to each column. The darkest cell is {}.", bytes_label(most));
        page.draw_text(&caption, &font(HPos::Left), (MARGIN, 16))?;
        let lanes = BTreeSet::from_iter(cells.values().map(|&(_, (_, lane))| lane));
        for (lane, left) in lanes.into_iter().zip((MARGIN..).step_by(130)) {
            let level = MARGIN + GRID + 24;
            page.draw(&Rectangle::new([(left, level - 8), (left + 16, level + 8)], colour(lane).filled()))?;
            page.draw_text(lane, &font(HPos::Left), (left + 22, level))?;
        }
        page.present()?;
    }
    Ok(text)
}
