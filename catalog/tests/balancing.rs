//! The partition map as members come and go.

use std::collections::{BTreeMap, BTreeSet};

use kindred_catalog::{MemberId, PartitionMap, Seat};

fn seats(ids: impl IntoIterator<Item = u64>, zones: u64) -> Vec<Seat> {
    let seat = |id| Seat { member: MemberId(id), zone: (zones > 0).then(|| (id % zones).to_string()) };
    ids.into_iter().map(seat).collect()
}

/// How far the members' sums differ, of a figure for each partition that they hold at `rank`.
fn spread(map: &PartitionMap, seats: &[Seat], rank: u8, figure: impl Fn(usize) -> u64) -> u64 {
    let mut sums: BTreeMap<_, u64> = seats.iter().map(|seat| (seat.member, 0)).collect();
    for partition in map.partitions() {
        *sums.get_mut(&map.owners(partition, rank)[usize::from(rank)]).unwrap() += figure(partition.0.into());
    }
    sums.values().max().unwrap() - sums.values().min().unwrap()
}

/// The copies of a table with so many backups that `to` has and `from` lacks.
fn gained(from: &PartitionMap, to: &PartitionMap, backups: u8) -> Vec<MemberId> {
    let gained = |at| to.owners(at, backups).iter().filter(move |new| !from.owners(at, backups).contains(new));
    to.partitions().flat_map(gained).copied().collect()
}

#[test]
fn up_to_a_hundred_members_and_back_counts_stay_even_and_few_copies_move() {
    let mut map = PartitionMap::even(271, &[MemberId(0)]);
    let (mut members, mut moves, mut least_moves) = (vec![0], [0; 3], [0; 3]);
    for step in 1..198 {
        let changed = if step < 100 { step } else { members.remove(step as usize * 37 % members.len()) };
        members.extend((step < 100).then_some(step));
        let seats = seats(members.iter().copied(), 0);
        let next = map.rebalanced(&seats, &[]);
        assert_eq!(next.rebalanced(&seats, &[]), next);
        for partition in next.partitions() {
            assert_eq!(BTreeSet::from_iter(next.owners(partition, u8::MAX)).len(), members.len());
        }
        for rank in (0..3).take(members.len()) {
            assert!(spread(&next, &seats, rank, |_| 1) <= 1 + u64::from(rank > 0), "{step}, rank {rank}");
            let (with, without) = if step < 100 { (&next, &map) } else { (&map, &next) };
            let own = gained(without, with, rank).into_iter().filter(|member| member.0 == changed);
            least_moves[usize::from(rank)] += own.count();
            moves[usize::from(rank)] += gained(&map, &next, rank).len();
        }
        map = next;
    }
    println!("{moves:?} copies moved, of which {least_moves:?} to newcomers or from leavers");
    assert_eq!(moves[0], least_moves[0]);
    assert!((1..3).all(|rank| moves[rank] * 100 <= least_moves[rank] * 105));
}

#[test]
fn no_member_inherits_much_of_anothers_primaries() {
    let mut map = PartitionMap::even(271, &[MemberId(0)]);
    for count in 2..=8 {
        map = map.rebalanced(&seats(0..count, 0), &[]);
        let mut shared = BTreeMap::<_, u64>::new();
        map.partitions().for_each(|partition| *shared.entry(map.owners(partition, 1)).or_default() += 1);
        let fair = 271_u64.div_ceil(count * (count - 1));
        assert!(shared.values().all(|&partitions| partitions <= 2 * fair), "{count}: {shared:?}");
    }
}

#[test]
fn copies_go_to_as_many_zones_as_there_are() {
    for zones in 1..=4 {
        let mut map = PartitionMap::even(271, &[MemberId(0)]);
        for count in (1..=9).chain([100, 99, 5]) {
            let seats = seats(0..count, zones);
            map = map.rebalanced(&seats, &[]);
            assert!(spread(&map, &seats, 0, |_| 1) <= 1);
            for partition in map.partitions() {
                let owners = map.owners(partition, zones as u8 - 1);
                assert_eq!(BTreeSet::from_iter(owners.iter().map(|owner| owner.0 % zones)).len(), owners.len());
            }
        }
    }
}

#[test]
fn of_the_maps_with_equal_counts_one_with_even_bytes_is_chosen() {
    // The first member has all four large partitions.
    let bytes: Vec<u64> = (0..271).map(|at| if at < 12 && at % 3 == 0 { 5000 } else { 100 }).collect();
    let (map, seats) = (PartitionMap::even(271, &[0, 1, 2].map(MemberId)), seats(0..4, 0));
    let next = map.rebalanced(&seats, &bytes);
    assert!(spread(&next, &seats, 0, |_| 1) <= 1);
    assert_eq!(gained(&map, &next, 0), [MemberId(3); 67]);
    assert!(spread(&next, &seats, 0, |at| bytes[at]) <= 2 * 5000);
    assert!(spread(&map.rebalanced(&seats, &[]), &seats, 0, |at| bytes[at]) > 2 * 5000);
}
