//! What `girandole plan --model` says of each rank's memory.

use bytesize::ByteSize;
use girandole_runtime::Preview;
use girandole_schedules::{Rank, RankMemory};

/// The height of a picture's rows.
fn top(preview: &Preview) -> u64 {
    preview.forecast.peaks().into_iter().max().unwrap_or(0)
}

/// As in `0-4a,29-33`.
fn layers(preview: &Preview, rank: usize) -> String {
    let layout = &preview.layout;
    let runs = layout.placement().stages_of(Rank(rank)).map(|stage| layout.parts().describe(layout.parts_of(stage)));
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
pub fn svg(preview: &Preview, assumed: &str) -> String {
    let budgets = &preview.budgets[..];
    let label = |(rank, peak)| format!("layers {}, at most {}", layers(preview, rank), ByteSize(peak));
    let labels: Vec<_> = preview.forecast.peaks().into_iter().enumerate().map(label).collect();
    let top = budgets.iter().copied().fold(top(preview), u64::max);
    let name = match budgets.first().filter(|first| budgets.iter().all(|own| own == *first)) {
        Some(&bytes) => format!("budget of {}", ByteSize(bytes)),
        None => "each rank's budget".into(),
    };
    let note = format!("memory over one step of {}, {assumed}; a full row is {}", preview.layout, ByteSize(top));
    preview.usage.to_svg(top, (budgets, &name), &labels, &note)
}
