//! Pictures of each rank's memory over a step: for the terminal and as SVG.

use super::RankMemory;
use crate::Timeline;
use crate::draw::{LEFT, WIDTH, svg_legend, svg_start, svg_text};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// From the bottom up, with what stays the same lowest: the index of each of [`RankMemory::PARTS`], and its colour.
const STACK: [(usize, &str); 6] =
    [(0, "#5fa3e6"), (2, "#b08ad9"), (4, "#8c8c8c"), (1, "#62b562"), (3, "#f2a444"), (5, "#fcd9a8")];
const FREE: &str = "#f0f0f0";
const BUDGET: &str = "#c0392b";

/// Each rank's memory over the time of a step.
pub struct Usage {
    /// For each rank, the times at which its memory changes, as shares of the step, and what it holds from then on.
    ranks: Vec<Vec<(f64, RankMemory)>>,
}

impl Usage {
    /// `levels` has, for each action of each rank, the most that is held during it and what is held after it.
    pub(super) fn new(timeline: &Timeline, levels: impl Iterator<Item = Vec<[RankMemory; 2]>>) -> Self {
        let length = timeline.makespan().max(f64::MIN_POSITIVE);
        let ranks = timeline.lanes.iter().zip(levels).map(|(lane, levels)| {
            let changes = lane
                .actions
                .iter()
                .zip(&levels)
                .map(|(span, &[during, after])| [(span.start / length, during), (span.end / length, after)]);
            let before = levels.iter().flatten().copied().min_by_key(RankMemory::total).unwrap_or_default();
            std::iter::once((0.0, before)).chain(changes.flatten()).collect()
        });
        Self { ranks: ranks.collect() }
    }

    /// For each rank, the most that it holds in each of `columns` equal parts of the step.
    fn columns(&self, columns: usize) -> impl Iterator<Item = Vec<RankMemory>> {
        self.ranks.iter().map(move |changes| {
            let mut most = vec![RankMemory::default(); columns];
            let ends = changes.iter().skip(1).map(|&(time, _)| time).chain([1.0]);
            for (&(start, held), end) in changes.iter().zip(ends).filter(|((start, _), end)| start < end) {
                let last = ((end * columns as f64).ceil() as usize).min(columns);
                for column in &mut most[((start * columns as f64) as usize).min(last)..last] {
                    *column = std::cmp::max_by_key(*column, held, RankMemory::total);
                }
            }
            most
        })
    }

    /// A line of bars for each rank, laid out as [`Timeline::to_text`]. A full bar is `top` bytes.
    pub fn to_text(&self, width: usize, top: u64) -> String {
        let digits = self.ranks.len().saturating_sub(1).to_string().len();
        let line = |(rank, columns): (usize, Vec<RankMemory>)| {
            let eighths = |held: &RankMemory| (held.total() as f64 / top as f64 * BARS.len() as f64).ceil() as usize;
            let bars = columns.iter().map(|held| BARS[eighths(held).clamp(1, BARS.len()) - 1]);
            format!("rank {rank:digits$} {}\n", bars.collect::<String>())
        };
        self.columns(width.clamp(20, 10_000) - "rank  ".len() - digits).enumerate().map(line).collect()
    }

    /// A band for each rank, whose height is `top` bytes, with the parts of its memory stacked and its entry of `labels`
    /// above it. Each rank's budget, if it has one, is a line that the legend calls `name`.
    pub fn to_svg(&self, top: u64, (budgets, name): (&[u64], &str), labels: &[String], note: &str) -> String {
        const ROW: usize = 104;
        const BAND: usize = 80;
        let bottom = 4 + ROW * self.ranks.len();
        let mut svg = svg_start(bottom + 56);
        for (rank, (columns, label)) in self.columns(WIDTH as usize).zip(labels).enumerate() {
            let (y, floor) = (ROW * (rank + 1) - BAND, ROW * (rank + 1));
            let height_of = |bytes: f64| floor as f64 - (bytes / top as f64).min(1.0) * BAND as f64;
            svg += &format!("<rect x=\"{LEFT}\" y=\"{y}\" width=\"{WIDTH}\" height=\"{BAND}\" fill=\"{FREE}\"/>\n");
            // Each part is drawn down to the floor, and those under it are then drawn over it.
            for (count, (_, colour)) in STACK.iter().enumerate().rev() {
                let up_to =
                    |held: &RankMemory| STACK[..=count].iter().map(|&(part, _)| held.parts()[part] as f64).sum();
                let mut outline = format!("M{LEFT} {floor}");
                for run in columns.iter().map(up_to).collect::<Vec<f64>>().chunk_by(|a, b| a == b) {
                    outline += &format!("V{:.1}h{}", height_of(run[0]), run.len());
                }
                svg += &format!("<path d=\"{outline}V{floor}Z\" fill=\"{colour}\"/>\n");
            }
            if let Some(&bytes) = budgets.get(rank) {
                let y = height_of(bytes as f64) - 1.0;
                svg += &format!("<rect x=\"{LEFT}\" y=\"{y:.1}\" width=\"{WIDTH}\" height=\"2\" fill=\"{BUDGET}\"/>\n");
            }
            svg += &svg_text(LEFT - 8.0, y + BAND / 2 + 4, "end", &format!("rank {rank}"));
            svg += &svg_text(LEFT, y - 6, "start", label);
        }
        let parts = STACK.iter().map(|&(part, colour)| (vec![colour], RankMemory::PARTS[part]));
        let others = [(vec![FREE], "free")].into_iter().chain(budgets.first().map(|_| (vec![BUDGET], name)));
        svg + &svg_legend(bottom + 8, parts.chain(others)) + &svg_text(LEFT, bottom + 44, "start", note) + "</svg>\n"
    }
}
