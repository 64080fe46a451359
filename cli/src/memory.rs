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
    const HEADINGS: [&str; 7] = ["weights", "gradients", "optimizer", "activations", "transfers", "workspace", "peak"];
    let top = top(preview);
    let mut text =
        format!("memory over the step; a full bar is {}\n{}", ByteSize(top), preview.usage.to_text(width, top));
    text += &format!("\nrank{}  layers\n", HEADINGS.map(|heading| format!("{heading:>12}")).concat());
    for (rank, memory) in preview.forecast.ranks.iter().enumerate() {
        let RankMemory { weights, gradients, optimizer, activations, transfers, workspace, .. } = *memory;
        let cells = [weights, gradients, optimizer, activations, transfers, workspace, memory.total()];
        let cells = cells.map(|bytes| format!("{:>12}", ByteSize(bytes).to_string()));
        text += &format!("{rank:4}{}  {}\n", cells.concat(), layers(preview, rank));
    }
    text
}

pub fn svg(preview: &Preview) -> String {
    let label = |(rank, peak)| format!("layers {}, at most {}", layers(preview, rank), ByteSize(peak));
    let labels: Vec<_> = preview.forecast.peaks().into_iter().enumerate().map(label).collect();
    let note = format!("memory over one step of {}; a full row is {}", preview.layout, ByteSize(top(preview)));
    preview.usage.to_svg(top(preview), &labels, &note)
}
