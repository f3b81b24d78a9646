//! From a log of events to histories, targets and candidates.

use std::collections::{BTreeMap, BTreeSet};

use oxteam::*;

use crate::support::*;

const CONFIG: &str = r#"
[dataset]
files = ["log.csv"]
format = "csv"
batch_size = 5
readers = 2
slots = [{ name = "user", type = "id", width = 1 }, { name = "item", type = "id", width = 1 }]

[dataset.history]
task = "retrieval"
user = "user"
item = "item"
time = "ts"
max_len = 3

[dump]
fields = ["item", "item.history"]
path = "dump"
ordered = true
format = "exact"
"#;

fn folder_with(log: impl AsRef<[u8]>) -> Folder {
    let folder = Folder::new();
    folder.write("run.toml", CONFIG);
    folder.write("log.csv", log);
    folder
}

/// Events in no order, as user, item and time. Each item occurs once, and tells its user and its place.
fn shuffled_events(users: u64) -> Vec<[u64; 3]> {
    let mut rng = fastrand::Rng::with_seed(5);
    let of_user =
        |user: u64| (0..1 + user % 9).map(move |place| [user, 10 * user + place, 7 * place + user]);
    let mut events: Vec<[u64; 3]> = (0..users).flat_map(of_user).collect();
    rng.shuffle(&mut events);
    events
}

fn csv(events: &[[u64; 3]]) -> String {
    events.iter().fold("user,item,ts\n".to_owned(), |text, [user, item, time]| {
        text + &format!("{user},{item},{time}\n")
    })
}

/// Each row's item and history.
fn dumped(folder: &Folder) -> Vec<(u64, Vec<u64>)> {
    folder.dumped_ids("item").concat().into_iter().zip(folder.dumped_ids("item.history")).collect()
}

#[test]
fn each_event_gets_the_latest_items_before_it_and_keeps_its_place_in_the_log() {
    // So many events reach the temporary files.
    let events = shuffled_events(16_000);
    let folder = folder_with(csv(&events));
    folder.infer(&["dataset.history.negatives=0", "dataset.batch_size=500"]).report();
    let history = |item: u64| Vec::from_iter(item - (item % 10).min(3)..item);
    assert!(
        dumped(&folder).into_iter().eq(events.iter().map(|[_, item, _]| (*item, history(*item))))
    );
}

#[test]
fn a_sequence_has_each_target_once_and_finds_it_among_the_candidates() {
    let events = shuffled_events(40);
    let folder = folder_with(csv(&events));
    let fields = "dump.fields=['item.history', 'item.next', 'item.next_weight', 'item.candidates']";
    for negatives in [&[][..], &["dataset.history.negatives=6"]] {
        folder.infer(&[&["dataset.history.task=sequence", fields], negatives].concat()).report();
        let [histories, candidates] =
            ["item.history", "item.candidates"].map(|it| folder.dumped_ids(it));
        let [places, weights] =
            ["item.next", "item.next_weight"].map(|it| folder.dumped_floats(it));
        let mut targets = Vec::new();
        for (row, (history, places)) in histories.iter().zip(&places).enumerate() {
            let candidates = &candidates[row / 5 * 5];
            let own: Vec<u64> = places.iter().map(|place| candidates[*place as usize]).collect();
            assert_eq!(own, Vec::from_iter(history.iter().map(|item| item + 1)));
            assert_eq!(BTreeSet::from_iter(candidates).len(), candidates.len());
            assert!(if negatives.is_empty() {
                candidates.len() == events.len()
            } else {
                candidates.len() <= 15 + 6
            });
            targets.extend(own);
        }
        targets.sort_unstable();
        assert!(
            targets.into_iter().eq(BTreeSet::from_iter(
                events.iter().map(|it| it[1]).filter(|item| item % 10 > 0)
            ))
        );
        assert!((weights[..5].concat().iter().sum::<f32>() - 5.0).abs() < 1e-5);
    }
}

#[test]
fn times_in_any_style_order_the_events_and_give_their_seconds() {
    let styles = [
        ["10", "-0.5e2", "3590"],
        ["1700000060000", "1700000000000", "1700003640000"],
        ["2024-03-01T00:01:00Z", "2024-03-01 00:00:00", "2024-03-01T02:00:40+01:00"],
    ];
    for [second, first, third] in styles {
        let folder = folder_with(format!(
            "user,item,ts\n1,2,{second}\n1,1,{first}\n1,3,{third}\n1,4,{third}\n"
        ));
        folder.infer(&["dump.fields=['item.history', 'item.history.seconds']"]).report();
        assert_eq!(folder.dumped_ids("item.history")[3], [1, 2, 3]);
        assert_eq!(folder.dumped_floats("item.history.seconds")[3], [0.0, 60.0, 3640.0]);
    }
}

#[test]
fn a_ranked_row_sees_only_chosen_items_of_earlier_times() {
    let folder = folder_with("user,item,ts,click\n1,1,1,1\n1,2,1,1\n1,3,2,0\n1,4,3,1\n2,5,9,1\n");
    let slots = "dataset.slots=[{name='item',type='id'},{name='click',type='label'}]";
    folder.infer(&[slots, "dataset.history.task=ranking", "dataset.history.when=click"]).report();
    assert_eq!(
        dumped(&folder),
        [(1, vec![]), (2, vec![]), (3, vec![1, 2]), (4, vec![1, 2]), (5, vec![])]
    );
}

#[test]
fn a_log_without_labels_gets_random_items_with_their_own_features() {
    let rows: String =
        (0..30).map(|n| format!("{},{},{n},{}\n", n % 4, n % 10, ["7|8", "9"][n % 2])).collect();
    let folder = folder_with(format!("user,item,ts,tags\n{rows}"));
    let changes = [
        "dataset.slots=[{name='item',type='id',width=1},{name='tags',type='id',separator='|',max_len=2}]",
        "dataset.history={task='ranking',user='user',item='item',time='ts',negatives=2,item_features=['tags']}",
        "dump.fields=['item', 'tags', 'item.label', 'item.history', 'item.history.tags.2']",
    ];
    folder.infer(&changes).report();
    let [items, tags, seconds] =
        ["item", "tags", "item.history.tags.2"].map(|it| folder.dumped_ids(it));
    assert_eq!(folder.dumped_floats("item.label").concat(), [1.0, 0.0, 0.0].repeat(30));
    for (row, (item, history)) in dumped(&folder).into_iter().enumerate() {
        assert_eq!(item == items[row / 3 * 3][0], row % 3 == 0);
        assert_eq!(tags[row], if item % 2 == 0 { &[7, 8][..] } else { &[9] });
        assert_eq!(
            seconds[row],
            Vec::from_iter(history.iter().map(|item| [8, 0][*item as usize % 2]))
        );
    }
}

#[test]
fn ready_made_lists_give_the_histories_of_the_same_events() {
    let fields =
        "dump.fields=['item', 'item.history', 'item.history.kind', 'item.history.seconds']";
    let changes = [fields, "dataset.history.item_features=['kind']"];
    let plain = folder_with("user,item,ts,kind\n1,5,10,a\n1,6,12,b\n1,7,20,a\n2,6,1,b\n2,5,4,a\n");
    let slots = "dataset.slots=[{name='item',type='id'},{name='kind',type='category'}]";
    plain.infer(&[&changes[..], &[slots]].concat()).report();

    let lists = folder_with("user,item,ts,kind\n1,5|6|7,10|12|20,a|b|a\n3,,,\n2,6|5,1|4,b|a\n");
    let slots = "dataset.slots=[{name='item',type='id',separator='|'},{name='ts',type='skip',separator='|'},{name='kind',type='category',separator='|',per='item'}]";
    let changes = [&changes[..], &[slots]].concat();
    let outcome = lists.infer(&changes);
    assert_says(&outcome.stderr, &["1 row(s) have no item in `item`"]);
    assert_eq!(lists.dump(), plain.dump());

    for (row, saying) in [
        ("1,5|6,1|2,a", "slot `kind`: expected a value for each of `item`, found 1 for 2"),
        ("1,5|6,1|2|3,a|b", "`ts`: expected a time, or one for each item, found 3"),
        ("1,5||6,1|2,a|b", "`item`: expected no item to be missing"),
    ] {
        lists.write("log.csv", format!("user,item,ts,kind\n{row}\n"));
        lists.infer(&changes).fails(1, &["log.csv:2", saying]);
    }
}

#[test]
fn bad_events_fail_the_run_or_are_skipped_and_kept() {
    let good = csv(&shuffled_events(30));
    for (row, saying) in [
        (",3,1", "`user`: expected one user"),
        ("1,3,soon", "`ts`: expected a time or a number"),
        ("1,3,", "`ts`: expected a time"),
    ] {
        let (folder, slots) = (
            folder_with(format!("{good}{row}\n")),
            "dataset.slots=[{name='item',type='id',width=1}]",
        );
        folder
            .infer(&[slots])
            .fails(1, &[&format!("log.csv:{}", good.lines().count() + 1), saying]);
        let report =
            folder.infer(&[slots, "dataset.on_bad_row=skip", "dataset.rejects=bad.tsv"]).report();
        assert_eq!(
            (&report["rows_skipped"], &report["rows_used"]),
            (&1.into(), &(good.lines().count() - 1).into())
        );
        assert!(folder.read("bad.tsv").ends_with(&format!("\t{row}\n")));
    }
    folder_with(format!("{good}1,3,2024-03-01\n"))
        .infer(&[])
        .fails(1, &["`ts` has numbers", "2024-03-01"]);
}

#[test]
fn what_cannot_go_with_histories_is_refused() {
    let folder = folder_with(csv(&shuffled_events(5)));
    for (change, saying) in [
        ("dataset.in_memory=true", "reads the log once"),
        ("dataset.shard=files", "every rank needs all of a user's events"),
        ("dataset.history.item=ts", "no slot is named `ts`"),
        ("dataset.history.time=user", "must be different columns"),
        ("dataset.history.when=user", "must be a label"),
        ("dataset.history.item_features=['item']", "is the item itself"),
        ("dataset.history.max_len=0", "must be from 1"),
        ("model.preset=sasrec", "must be \"sequence\" for this preset"),
    ] {
        folder.infer(&[change]).fails(2, &[saying]);
    }
    let plain = Folder::with_rows(10);
    plain.train(&["eval.last_item=true"]).fails(2, &["eval.last_item", "needs [dataset.history]"]);
    plain.train(&["model={preset='two-tower'}"]).fails(2, &["learns from a log of events"]);
}

/// The items of the batches that a run trains on, and the rows of its evaluation and its test.
fn split(folder: &Folder, changes: &[&str]) -> (BTreeSet<u64>, [u64; 2]) {
    let model = [
        "model={preset='two-tower',settings={dim=4,inputs=['item.history']}}",
        "dataset.batch_size=64",
    ];
    let report =
        MultiTrainer::new(folder.desc(&[&model, changes].concat())).unwrap().train().unwrap();
    let seen =
        dumped(folder).into_iter().flat_map(|(item, history)| [vec![item], history].concat());
    (seen.collect(), [report.eval, report.test].map(|it| it.map_or(0, |it| it.rows)))
}

#[test]
fn nothing_at_or_after_a_held_out_event_is_trained_on() {
    let events = shuffled_events(180);
    let folder = folder_with(csv(&events));
    let later = |item: u64| item / 10 % 9 - item % 10;
    let (seen, [held, last]) = split(&folder, &["eval={last_item=true,holdout=0.5}"]);
    let mut unseen = BTreeMap::<u64, u64>::new();
    events
        .iter()
        .filter(|it| !seen.contains(&it[1]))
        .for_each(|it| *unseen.entry(later(it[1])).or_default() += 1);
    assert_eq!((unseen, last), ([(0, 160), (1, held)].into(), 160));
    assert!((50..90).contains(&held), "{held}");

    let (seen, [held, _]) = split(&folder, &["eval={holdout=0.2,by='ts',split='latest'}"]);
    let [trained, rest] = [true, false].map(|is_seen| {
        events
            .iter()
            .filter(|it| seen.contains(&it[1]) == is_seen)
            .map(|it| it[2])
            .collect::<Vec<_>>()
    });
    assert!(trained.iter().max() < rest.iter().min() && rest.len() as u64 == held);
}

#[test]
fn no_slot_of_a_sequence_tells_of_later_events() {
    let folder =
        folder_with("user,item,ts,level,stars\n1,1,1,10,5\n1,2,2,20,\n1,3,3,30,3\n1,4,4,40,2\n");
    let slots = "dataset.slots=[{name='item',type='id'},{name='level',type='float'},{name='stars',type='id'}";
    let run = |slot: &str| {
        let fields = "dump.fields=['level', 'item.history.stars']";
        folder.infer(&[
            &format!("{slots}{slot}]"),
            "dataset.history.task=sequence",
            "dataset.history.event_features=['stars']",
            fields,
        ])
    };
    run("").report();
    assert_eq!(
        (folder.dumped_floats("level"), folder.dumped_ids("item.history.stars")),
        (vec![vec![10.0]], vec![vec![5, 0, 3]])
    );
    run(",{name='ts',type='weight'}").fails(2, &["cannot weigh them"]);
    run(",{name='pair',type='category',cross=['item','user']}")
        .fails(2, &["`pair`", "would give the target away"]);
}
