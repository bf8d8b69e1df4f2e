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
    let gained =
        |at| to.owners(at, backups).iter().filter(move |new| !from.owners(at, backups).contains(new));
    to.partitions().flat_map(gained).copied().collect()
}

#[test]
fn up_to_a_hundred_members_and_back_counts_stay_even_and_the_fewest_copies_move() {
    let mut map = PartitionMap::even(271, &[MemberId(0)]);
    let mut members = vec![0];
    for (step, count) in (1..).zip([2, 3, 4, 5, 6, 7, 8, 30, 99, 100, 99, 98, 40, 9, 8, 7, 6, 5, 4, 3, 2, 1])
    {
        let before = members.clone();
        while members.len() > count {
            members.remove(step * 37 % members.len());
        }
        members.extend((100 * step as u64..).take(count - members.len()));
        let seats = seats(members.iter().copied(), 0);
        let next = map.rebalanced(&seats, &[]);
        assert_eq!(next.rebalanced(&seats, &[]), next);
        for partition in next.partitions() {
            assert_eq!(BTreeSet::from_iter(next.owners(partition, u8::MAX)).len(), members.len());
        }
        for rank in (0..3).take(members.len()) {
            assert!(spread(&next, &seats, rank, |_| 1) <= 1 + u64::from(rank > 0), "{count}, rank {rank}");
            // Only newcomers gain copies, and only leavers lose any.
            let (moved, stayers) = match before.len() < count {
                true => (gained(&map, &next, rank), &before),
                false => (gained(&next, &map, rank), &members),
            };
            assert!(!moved.iter().any(|member| stayers.contains(&member.0)), "{count}, rank {rank}");
        }
        map = next;
    }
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
        for count in (1..=7).chain([30, 29, 5]) {
            let seats = seats(0..count, zones);
            map = map.rebalanced(&seats, &[]);
            assert!(spread(&map, &seats, 0, |_| 1) <= 1);
            for partition in map.partitions() {
                let owners = map.owners(partition, zones as u8 - 1);
                assert_eq!(
                    BTreeSet::from_iter(owners.iter().map(|owner| owner.0 % zones)).len(),
                    owners.len()
                );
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
