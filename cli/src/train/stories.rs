//! The default run's text: one-line stories drawn from a small grammar.
//!
//! A minute of training on natural text gives only word-like noise. Here it learns the spelling, the grammar and the
//! agreement of numbers and pronouns, and the held-out stories are new to it. Checkpoints of the default run hold this
//! text's hash, so it must never change.

use girandole_runtime::Key;

/// The share that is held out unless a flag says otherwise, and the steps between its evaluations.
pub const HELD_OUT: f64 = 0.05;
pub const EVALUATE_EVERY: u64 = 100;
pub const STEPS: u64 = 400;
/// The learning rate, unless a flag sets any part of that.
pub const PEAK_RATE: f64 = 3e-3;
pub const LAST_RATE: f64 = 1e-4;
pub const WARM_UP: u64 = 20;

const STORIES: u64 = 5000;

const PEOPLE: [(&str, &str, &str); 8] = [
    ("Mira", "she", "her"),
    ("Tom", "he", "his"),
    ("The old woman", "she", "her"),
    ("The miller", "he", "his"),
    ("A girl", "she", "her"),
    ("The baker's son", "he", "his"),
    ("The children", "they", "their"),
    ("Two sailors", "they", "their"),
];
const VERBS: [&str; 8] = ["lit", "made", "found", "sold", "carried", "painted", "dropped", "counted"];
const NUMBERS: [&str; 6] = ["a", "one", "two", "three", "seven", "twelve"];
const COLOURS: [&str; 6] = ["red", "green", "golden", "silver", "blue", "white"];
const THINGS: [&str; 6] = ["rocket", "candle", "lantern", "wheel", "star", "ribbon"];
const PLACES: [&str; 6] = ["by the river", "at the fair", "on the bridge", "in the meadow", "near the mill", "in town"];
const TIMES: [&str; 4] = ["at dusk", "last winter", "before dawn", "one night"];
const DEEDS: [&str; 5] = ["laughed", "went home", "sang a song", "fell asleep", "ran for water"];
const BELONGINGS: [&str; 4] = ["workshop", "boat", "garden", "kitchen"];

fn story(key: Key) -> String {
    let choose = |name: &str, count: usize| (key.with_text(name).bits() % count as u64) as usize;
    let word = |name: &str, words: &[&'static str]| words[choose(name, words.len())];
    let ((person, they, their), number) = (PEOPLE[choose("person", PEOPLE.len())], word("number", &NUMBERS));
    let plural = if NUMBERS[..2].contains(&number) { "" } else { "s" };
    let (verb, colour, thing) = (word("verb", &VERBS), word("colour", &COLOURS), word("thing", &THINGS));
    let ending = match choose("ending", 3) {
        0 => format!(" {} {}", word("place", &PLACES), word("time", &TIMES)),
        1 => format!(", and then {they} {}", word("deed", &DEEDS)),
        _ => format!(" in {their} {}", word("belonging", &BELONGINGS)),
    };
    format!("{person} {verb} {number} {colour} {thing}{plural}{ending}.\n")
}

pub fn text() -> String {
    (0..STORIES).map(|index| story(Key::new(0).with(index))).collect()
}
