use girandole::ScheduleKind;
use girandole::schedules::Schedule;

const MIXED: &str = "0F0,0F1,0F2,3F0,3I0,(0F3;3W0)OVERLAP_F_B,3F1,3B1,0B0,3F2,3B2,0B1,3F3,3B3,0I2,0I3,0W3,0W2\n\
                     1F0,2F0,1F1,2F1,2B0,1B0,1F2,2F2,2B1,1B1,1F3,2F3,2I2,1B2,2B3,1B3,2W2\n";

/// Files for 2 ranks and 4 microbatches. `SCHEDULE_FILES` may name a folder of more, such as PyTorch's own.
pub fn schedule_files() -> impl Iterator<Item = ScheduleKind> {
    let folder = std::env::var_os("SCHEDULE_FILES").into_iter().flat_map(|folder| std::fs::read_dir(folder).unwrap());
    let files = [MIXED.into()].into_iter().chain(folder.map(|entry| std::fs::read(entry.unwrap().path()).unwrap()));
    files.map(|file| ScheduleKind::Custom(Schedule::from_csv(&file).unwrap()))
}
