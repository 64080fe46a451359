//! Pictures of each rank's memory over a step: for the terminal and as SVG.

use crate::Timeline;
use crate::draw::{svg_start, svg_text};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Each rank's memory over the time of a step.
pub struct Usage {
    /// For each rank, the times at which its memory changes, as shares of the step, and the bytes from then on.
    ranks: Vec<Vec<(f64, f64)>>,
}

impl Usage {
    /// `levels` has, for each action of each rank, the most bytes during it and those after it.
    pub(super) fn new(timeline: &Timeline, levels: impl Iterator<Item = Vec<[f64; 2]>>) -> Self {
        let length = timeline.makespan().max(f64::MIN_POSITIVE);
        let ranks = timeline.lanes.iter().zip(levels).map(|(lane, levels)| {
            let changes = lane
                .actions
                .iter()
                .zip(&levels)
                .map(|(span, &[during, after])| [(span.start / length, during), (span.end / length, after)]);
            let before = levels.iter().flatten().copied().fold(f64::INFINITY, f64::min);
            std::iter::once((0.0, before)).chain(changes.flatten()).collect()
        });
        Self { ranks: ranks.collect() }
    }

    /// For each rank, the most that it holds in each of `columns` equal parts of the step, as a share of `top`.
    fn columns(&self, columns: usize, top: u64) -> impl Iterator<Item = Vec<f64>> {
        self.ranks.iter().map(move |changes| {
            let mut most = vec![0f64; columns];
            let ends = changes.iter().skip(1).map(|&(time, _)| time).chain([1.0]);
            for (&(start, bytes), end) in changes.iter().zip(ends).filter(|((start, _), end)| start < end) {
                let last = ((end * columns as f64).ceil() as usize).min(columns);
                for share in &mut most[((start * columns as f64) as usize).min(last)..last] {
                    *share = share.max(bytes / top as f64).min(1.0);
                }
            }
            most
        })
    }

    /// A line of bars for each rank, laid out as [`Timeline::to_text`]. A full bar is `top` bytes.
    pub fn to_text(&self, width: usize, top: u64) -> String {
        let digits = self.ranks.len().saturating_sub(1).to_string().len();
        let line = |(rank, shares): (usize, Vec<f64>)| {
            let bar = |share: f64| BARS[((share * BARS.len() as f64).ceil() as usize).clamp(1, BARS.len()) - 1];
            format!("rank {rank:digits$} {}\n", shares.into_iter().map(bar).collect::<String>())
        };
        self.columns(width.clamp(20, 10_000) - "rank  ".len() - digits, top).enumerate().map(line).collect()
    }

    /// A band for each rank, whose height is `top` bytes, with that rank's entry of `labels` in it.
    pub fn to_svg(&self, top: u64, labels: &[String], note: &str) -> String {
        const LEFT: f64 = 70.0;
        const WIDTH: usize = 1120;
        const ROW: usize = 70;
        let (right, bottom) = (LEFT + WIDTH as f64, 10 + ROW * self.ranks.len());
        let mut svg = svg_start(right + 10.0, bottom + 24);
        for (rank, (shares, label)) in self.columns(WIDTH, top).zip(labels).enumerate() {
            let (y, height) = (10 + ROW * rank, ROW - 6);
            let mut outline = format!("M{LEFT} {}", y + height);
            for run in shares.chunk_by(|a, b| a == b) {
                outline += &format!("V{:.1}h{}", y as f64 + (1.0 - run[0]) * height as f64, run.len());
            }
            svg += &format!("<rect x=\"{LEFT}\" y=\"{y}\" width=\"{WIDTH}\" height=\"{height}\" fill=\"#f0f0f0\"/>\n");
            svg += &format!("<path d=\"{outline}V{}Z\" fill=\"#b3d4f5\"/>\n", y + height);
            svg += &svg_text(LEFT - 8.0, y + height / 2 + 4, "end", &format!("rank {rank}"));
            svg += &svg_text(LEFT + 6.0, y + height - 6, "start", label);
        }
        svg + &svg_text(right, bottom + 12, "end", note) + "</svg>\n"
    }
}
