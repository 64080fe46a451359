//! Pictures of a timeline: for the terminal and as SVG.

use crate::timeline::{Lane, Span, extent, intervals};
use crate::{ActionKind, Timeline};

/// A colour as an index into a terminal's 256 and as RGB.
type Colour = (u8, &'static str);

/// By kind of action: the colours of a rank's first chunk and of its second, which then alternate.
const COLOURS: [[Colour; 2]; 4] = [
    [(153, "#b3d4f5"), (75, "#5fa3e6")],
    [(151, "#b5e0b0"), (71, "#62b562")],
    [(223, "#fcd9a8"), (215, "#f2a444")],
    [(183, "#dcc8f0"), (140, "#b08ad9")],
];
const OTHER: Colour = (250, "#c4c4c4");
const REDUCTION: &str = "#c0392b";
const SLICE: &str = "#1c3f6e";
const IDLE: &str = "#f0f0f0";

/// Where the rows of an SVG start, their width, and the most that a character takes.
pub(crate) const LEFT: f64 = 70.0;
pub(crate) const WIDTH: f64 = 1120.0;
const CHARACTER: f64 = 7.0;

/// One box of a picture, placed in shares of the picture's width.
struct Block {
    name: String,
    /// An action's name without its stage: `F3`, or `f3` on a rank's second chunk.
    short: String,
    slice: Option<String>,
    colour: Colour,
    left: f64,
    right: f64,
}

impl Timeline {
    /// The start and the length of the time that pictures show.
    fn window(&self) -> (f64, f64) {
        extent(self.lanes.iter().flat_map(|lane| intervals(&lane.actions).chain(intervals(&lane.others))))
    }

    fn kinds(&self) -> impl Iterator<Item = ActionKind> {
        let occurs = |kind| self.lanes.iter().any(|lane| lane.actions.iter().any(|span| span.what.kind == kind));
        ActionKind::ALL.into_iter().filter(move |&kind| occurs(kind))
    }

    fn has_chunks(&self) -> bool {
        self.lanes.iter().any(|lane| lane.actions.windows(2).any(|pair| pair[0].what.stage != pair[1].what.stage))
    }

    fn has_others(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.others.is_empty())
    }

    /// A line for each rank, `width` characters wide (from 20 to 10,000), then a legend. With `colour`, it has ANSI
    /// escapes.
    pub fn to_text(&self, width: usize, colour: bool) -> String {
        let paint = |text: &str, (code, _): Colour| match colour {
            true => format!("\x1b[38;5;16;48;5;{code}m{text}\x1b[0m"),
            false => text.to_owned(),
        };
        let digits = self.lanes.len().saturating_sub(1).to_string().len();
        let columns = width.clamp(20, 10_000) - "rank  ".len() - digits;
        let column = |share: f64| ((share * columns as f64).round() as usize).min(columns);
        let window = self.window();

        let mut text = String::new();
        for (rank, lane) in self.lanes.iter().enumerate() {
            text += &format!("rank {rank:digits$} ");
            let mut at = 0;
            for block in blocks(lane, window) {
                let (left, right) = (column(block.left).max(at), column(block.right));
                if left < right {
                    let room = right - left;
                    let fits = block.colour == OTHER || block.short.len() <= room;
                    let label: String = block.short.chars().take(if fits { room } else { 1 }).collect();
                    let cell = if colour { format!("{label:room$}") } else { format!("{label:-<room$}") };
                    text += &(".".repeat(left - at) + &paint(&cell, block.colour));
                    at = right;
                }
            }
            text += &(".".repeat(columns - at) + "\n");
        }
        for kind in self.kinds() {
            let (letter, [first, second]) = (kind.letter(), COLOURS[kind as usize]);
            text += &paint(&letter.to_string(), first);
            if colour && self.has_chunks() {
                text += &paint(&letter.to_ascii_lowercase().to_string(), second);
            }
            text += &format!(" {}  ", kind.describe());
        }
        if colour && self.has_others() {
            text += &format!("{} other work  ", paint(" ", OTHER));
        }
        text + if self.has_chunks() { ". idle  (lower case: second chunk)\n" } else { ". idle\n" }
    }

    /// A picture with a row for each rank. A box shows its microbatch, and its action when pointed at.
    pub fn to_svg(&self) -> String {
        const ROW: usize = 30;
        let bottom = 10 + ROW * self.lanes.len();
        let (text, rect, mut svg) = (svg_text, svg_rect, svg_start(bottom + 54));
        let window = self.window();
        for (rank, lane) in self.lanes.iter().enumerate() {
            let y = 10 + ROW * rank;
            svg += &text(LEFT - 8.0, y + 18, "end", &format!("rank {rank}"));
            svg += &rect(LEFT, y, WIDTH, ROW - 2, IDLE, "idle");
            for block in blocks(lane, window) {
                let (x, width) = (LEFT + block.left * WIDTH, (block.right - block.left) * WIDTH);
                svg += &rect(x, y, width, ROW - 2, block.colour.1, &block.name);
                svg.extend(block.slice.map(|slice| rect(x, y, width, 4, SLICE, &slice)));
                // The colour of an action tells its kind, which leaves the microbatch to write.
                let label = if block.colour == OTHER { &block.name } else { &block.short[1..] };
                if label.chars().count() as f64 * CHARACTER <= width {
                    svg += &text(x + width / 2.0, y + 18, "middle", label);
                }
            }
            for Span { what, start, end } in &lane.beside {
                let [left, right] = [start, end].map(|time| ((time - window.0) / window.1).clamp(0.0, 1.0) * WIDTH);
                svg += &rect(LEFT + left, y + ROW - 8, (right - left).max(1.0), 6, REDUCTION, &what.0);
            }
        }
        let shades = |kind: ActionKind| COLOURS[kind as usize].iter().take(1 + usize::from(self.has_chunks()));
        let mut legend: Vec<_> =
            self.kinds().map(|kind| (shades(kind).map(|colour| colour.1).collect(), kind.describe())).collect();
        let has_sums = self.lanes.iter().any(|lane| !lane.beside.is_empty());
        legend.extend(self.has_others().then(|| (vec![OTHER.1], "other work")));
        legend.extend(has_sums.then(|| (vec![REDUCTION], "sum of gradients, or copy")));
        let has_slices = self.lanes.iter().any(|lane| lane.slices.iter().any(Option::is_some));
        legend.extend(has_slices.then(|| (vec![SLICE], "slice of a row")));
        legend.push((vec![IDLE], "idle"));
        let chunks = if self.has_chunks() { ", darker is a rank's second chunk" } else { "" };
        let note = format!("numbers are microbatches{chunks}; idle {:.1}%", self.idle() * 100.0);
        svg + &svg_legend(bottom + 8, legend.into_iter()) + &text(LEFT, bottom + 44, "start", &note) + "</svg>\n"
    }
}

/// A rank's boxes from left to right.
fn blocks(lane: &Lane, (origin, length): (f64, f64)) -> Vec<Block> {
    let share = |time: f64| if length > 0.0 { (time - origin) / length } else { 0.0 };
    let block = |name, short, colour, start, end| Block {
        name,
        short,
        slice: None,
        colour,
        left: share(start),
        right: share(end),
    };
    let mut stages: Vec<_> = lane.actions.iter().map(|span| span.what.stage).collect();
    stages.sort_unstable();
    stages.dedup();

    let actions = lane.actions.iter().zip(&lane.slices).map(|(span, slice)| {
        let action = span.what;
        let chunk = stages.partition_point(|&stage| stage < action.stage);
        let letter = action.kind.letter();
        let short = format!("{}{}", [letter, letter.to_ascii_lowercase()][chunk % 2], action.microbatch);
        let colour = COLOURS[action.kind as usize][chunk % 2];
        Block { slice: slice.clone(), ..block(action.to_string(), short, colour, span.start, span.end) }
    });
    let others = lane.others.iter().map(|span| {
        let unprintable = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
        let name = span.what.replace(unprintable, " ");
        block(name.clone(), name, OTHER, span.start, span.end)
    });
    let mut blocks: Vec<_> = actions.chain(others).collect();
    blocks.sort_by(|a, b| a.left.total_cmp(&b.left));
    blocks
}

/// The start of a picture with a white background.
pub(crate) fn svg_start(height: usize) -> String {
    let width = LEFT + WIDTH + 10.0;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         viewBox=\"0 0 {width} {height}\" font-family=\"sans-serif\" font-size=\"12\" fill=\"#1c1c1c\">\n\
         <style>text {{ pointer-events: none }}</style>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n"
    )
}

fn svg_rect(x: f64, y: usize, width: f64, height: usize, fill: &str, title: &str) -> String {
    let (size, stroke) = (format!(r#"width="{width:.2}" height="{height}""#), (width / 8.0).min(1.0));
    let paint = format!(r#"fill="{fill}" stroke="white" stroke-width="{stroke:.2}""#);
    format!("<rect x=\"{x:.2}\" y=\"{y}\" {size} {paint}><title>{}</title></rect>\n", escape(title))
}

/// A line that has each entry's colours, and then its name.
pub(crate) fn svg_legend<'a>(y: usize, entries: impl Iterator<Item = (Vec<&'a str>, &'a str)>) -> String {
    let (mut svg, mut x) = (String::new(), LEFT);
    for (colours, name) in entries {
        for colour in colours {
            svg += &svg_rect(x, y, 16.0, 16, colour, name);
            x += 16.0;
        }
        svg += &svg_text(x + 5.0, y + 12, "start", name);
        x += 19.0 + name.len() as f64 * CHARACTER;
    }
    svg
}

pub(crate) fn svg_text(x: f64, y: usize, anchor: &str, text: &str) -> String {
    format!("<text x=\"{x:.2}\" y=\"{y}\" text-anchor=\"{anchor}\">{}</text>\n", escape(text))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
