use girandole_schedules::{Planner, Schedule, ScheduleKind};
use proptest::prelude::*;

use crate::{even_plan, seeded};

const CLEAN: &str = "0F0,0F1,0B0,0I1,0W1\n1F0,1B0,1F1,1B1\n";

fn problem(text: &str) -> String {
    Schedule::from_csv(text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn every_built_in_schedule_reads_back_as_written() {
    for kind in ScheduleKind::BUILT_IN {
        let plan = even_plan(kind, (3, 11, [1.0; 4]));
        assert_eq!(&Schedule::from_csv(plan.schedule().to_csv().as_bytes()).unwrap(), plan.schedule());
    }
}

#[test]
fn files_from_pytorch_and_from_spreadsheets_read_as_the_clean_one() {
    let utf16 =
        |bytes: fn(u16) -> [u8; 2]| "\u{feff}".encode_utf16().chain(CLEAN.encode_utf16()).flat_map(bytes).collect();
    let texts = [
        "0F0,0F1,,,0B0,0I1,0W1\n,1F0,1B0,1F1,1B1",
        "0F0,(0F1;0B0)OVERLAP_F_B,0I1,0W1\n1F0,1B0,1F1,1B1\n",
        "0UNSHARD,0F0,0SEND_F0,0F1,0RECV_B0,0B0,0WAIT_SEND_F0,0I1,0W1,0REDUCE_GRAD\n\
         1RECV_F0,1F0,1B0,1F1,1B1,1RESHARD\n",
        "\u{feff}0F0,0F1,0B0,0I1,0W1\r\n1F0,1B0,1F1,1B1,\r\n,,,,\r\n\r\n",
        "sep=;\r\n0F0;\"(0F1;0B0)OVERLAP_F_B\";0I1;0W1\r\n1F0;1B0;1F1;1B1\r\n",
        "\"0F0\",\"(0F1\",\"0B0)OVERLAP_F_B\",0I1,0W1\n1F0,1B0,1F1,1B1\n",
        "0F0;(0F1;0B0)OVERLAP_F_B;0I1;0W1\r1F0;1B0;1F1;1B1\r",
        "\n \"0F0\"\t0f1 \t\u{a0}0B0\t0I1\t0W1\n\n1F0\t1B0\t1F1\t1B1\t\n",
    ];
    let files = texts.map(|text| text.as_bytes().to_vec()).into_iter();
    for file in files.chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
        assert_eq!(Schedule::from_csv(&file).unwrap().to_csv(), CLEAN, "{}", file.escape_ascii());
    }
}

#[test]
fn an_invalid_file_names_the_cell() {
    for (text, expected) in [
        ("0F0,0B0\n\n,1F0,1X0", "row 3, column 3: \"1X0\" is not an action"),
        ("0F,0B0", "row 1, column 1: \"0F\" is not"),
        ("0F0,-1B0", "row 1, column 2: \"-1B0\" is not"),
        ("0F0 0B0", "row 1, column 1: \"0F0 0B0\" is not"),
        ("(0F0;0B0,0F1", "row 1, column 1: \"(0F0;0B0,0F1\" is not"),
        ("0F99999999999999999999999", "row 1, column 1"),
        ("0F0,,0F0,0B0", "row 1, column 3: 0F0 repeats the work of 0F0 (row 1, column 1)"),
        ("0F0,0B0,0I0", "row 1, column 3: 0I0 repeats the work of 0B0"),
        ("0F0,0B0,0W0", "row 1, column 3: 0W0 repeats half of 0B0"),
        ("0F0,0I0", "row 1, column 2: 0I0 has no weight gradient"),
        ("0F0,0W0", "row 1, column 1: 0F0 has no backward"),
        ("0F1,0B1", "rank 0 lacks 0F0"),
        ("0F0\n0B0", "row 2, column 1: 0B0 is on rank 1, but its stage is on rank 0"),
        ("0F0,0B0\n2F0,2B0", "no rank runs stage 1"),
        ("0F0,0F4000000000", "row 1, column 2: 0F4000000000: 4000000001 microbatches on 1 stages are too many"),
        ("4000000000F0", "row 1, column 1: 4000000000F0: the number of stages must be from 1 to 4096"),
        ("0F0,0B0\n1UNSHARD", "rank 1 has no action"),
        (" \n,,\n", "has no actions"),
    ] {
        assert!(problem(text).contains(expected), "{text:?}: {}", problem(text));
    }
}

#[test]
fn a_deadlock_shows_only_the_ranks_in_its_cycle() {
    assert_eq!(
        problem("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n2F0,2F1,2B0,2B1"),
        "the schedule deadlocks: rank 1 stops at 1B0 (row 2, column 2), which needs 2B0 from rank 2; \
         rank 2 stops at 2F1 (row 3, column 2), which needs 1F1 from rank 1"
    );
    assert!(problem("0F0,0W0,0I0").contains("stops at 0W0 (row 1, column 2), which needs 0I0 from later in its own"));
}

#[test]
fn a_short_batch_drops_the_missing_microbatches_and_a_long_one_is_refused() {
    let kind = ScheduleKind::Custom(Schedule::from_csv(CLEAN.as_bytes()).unwrap());
    let layout = Planner::new(kind, 2, 2).layout(None, &[]).unwrap();
    assert_eq!(layout.plan(&[5]).unwrap().schedule().to_csv(), "0F0,0B0\n1F0,1B0\n");
    assert_eq!(layout.plan(&[1; 3]).unwrap_err().setting(), Some("microbatches"));
}

#[test]
fn a_schedule_is_a_name_or_a_file_and_errors_say_which() {
    let path = format!("{}/schedule.csv", env!("CARGO_TARGET_TMPDIR"));
    let read = |text: &str| {
        std::fs::write(&path, text).unwrap();
        ScheduleKind::from_name_or_file(&path).map_err(|error| error.to_string())
    };
    assert_eq!(read(CLEAN), Ok(ScheduleKind::Custom(Schedule::from_csv(CLEAN.as_bytes()).unwrap())));
    assert!(read("0F0,oops").unwrap_err().starts_with(&format!("{path}: row 1, column 2")));

    let problem = |text| ScheduleKind::from_name_or_file(text).unwrap_err().to_string();
    assert_eq!(ScheduleKind::from_name_or_file("1F1B").unwrap(), ScheduleKind::OneFOneB);
    assert!(problem("zbw").contains("\"zbw\": use one of gpipe, 1f1b"));
    assert!(problem("missing.csv").starts_with("missing.csv: "));
}

fn any_or_likely_byte() -> impl Strategy<Value = u8> {
    prop_oneof![any::<u8>(), prop::sample::select(b"012FBIW,\n(;)".to_vec())]
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_damaged_file_is_refused_or_can_run(
        edits in prop::collection::vec((0..CLEAN.len(), any_or_likely_byte()), 1..4),
    ) {
        let mut bytes = CLEAN.as_bytes().to_vec();
        edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        match Schedule::from_csv(&bytes) {
            Err(error) => prop_assert_eq!(error.setting(), Some("schedule")),
            Ok(schedule) => {
                let (ranks, sizes) = (schedule.placement().ranks(), vec![1; schedule.microbatches()]);
                let layout = Planner::new(ScheduleKind::Custom(schedule), ranks, 9).layout(None, &[]).unwrap();
                prop_assert!(layout.plan(&sizes).is_ok());
            }
        }
    }
}
