//! What `girandole plan --model` says of each rank's memory.

use bytesize::ByteSize;
use girandole_runtime::Preview;
use girandole_schedules::{Rank, RankMemory};

/// The height of a picture's rows.
fn top(preview: &Preview) -> u64 {
    preview.forecast.peaks().into_iter().max().unwrap_or(0)
}

/// As in `0-4,29-33`.
fn layers(preview: &Preview, rank: usize) -> String {
    let runs = preview.layout.placement().stages_of(Rank(rank)).map(|stage| match preview.layout.layers(stage) {
        layers if layers.len() == 1 => layers.start.to_string(),
        layers => format!("{}-{}", layers.start, layers.end - 1),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// A picture over time, and a table of each rank's peak.
pub fn text(preview: &Preview, width: usize) -> String {
    let top = top(preview);
    let mut text =
        format!("memory over the step; a full bar is {}\n{}", ByteSize(top), preview.usage.to_text(width, top));
    let headings = RankMemory::PARTS.into_iter().chain(["peak"]).map(|heading| format!("{heading:>12}"));
    text += &format!("\nrank{}  layers\n", headings.collect::<String>());
    for (rank, memory) in preview.forecast.ranks.iter().enumerate() {
        let cells = memory.parts().into_iter().chain([memory.total()]);
        let cells: String = cells.map(|bytes| format!("{:>12}", ByteSize(bytes).to_string())).collect();
        text += &format!("{rank:4}{cells}  {}\n", layers(preview, rank));
    }
    text
}

/// `assumed` ends its caption.
pub fn svg(preview: &Preview, budget: Option<u64>, assumed: &str) -> String {
    let label = |(rank, peak)| format!("layers {}, at most {}", layers(preview, rank), ByteSize(peak));
    let labels: Vec<_> = preview.forecast.peaks().into_iter().enumerate().map(label).collect();
    let (top, name) = (top(preview).max(budget.unwrap_or(0)), format!("budget of {}", ByteSize(budget.unwrap_or(0))));
    let note = format!("memory over one step of {}, {assumed}; a full row is {}", preview.layout, ByteSize(top));
    preview.usage.to_svg(top, budget.map(|bytes| (bytes, name.as_str())), &labels, &note)
}
