//! Mending a history whose pages are from different times, after a power cut.
//!
//! Every entry of a block's generation was once a true snapshot, so whichever of them reached the
//! disk can be kept. Nobody else may use the blocks meanwhile.

use super::{
    super::{
        block::{Block, Link, Status, Word},
        state::LARGEST_TOTAL,
    },
    ring::{Ring, between, head},
};

/// Each move is to a larger block, so a longer chain than this is corrupt.
pub(super) const MOST_MOVES: usize = 8;

/// Follows a history to the last block that reached the disk, and mends that. Returns a link to it,
/// or `None` if there is no history.
pub(crate) fn repair<'a>(link: Link, block: impl Fn(Link) -> Option<Block<'a>>) -> Option<Link> {
    let ring = |link: Link| Some(Ring::load(block(link)?, link.generation));
    let mut last = (link, ring(link)?);
    for _ in 0..MOST_MOVES {
        let Status::Moved(to) = last.1.head.status() else { break };
        let Some(next) = ring(to).filter(|it| it.has_arrived()) else { break };
        last = (to, next);
    }
    match last.1.head.status() {
        Status::Window => last.1.mend(),
        Status::Moved(_) => last.1.undo_move()?,
        _ => return None,
    }
    Some(last.0)
}

impl Ring<'_> {
    /// Whether enough of a block that a history moved to is on disk. Without its oldest entry, the
    /// next one would count as expired. A block that was freed has arrived too.
    fn has_arrived(self) -> bool {
        match self.head.status() {
            Status::Window => self.oldest().low() == self.generation,
            Status::Moved(_) => true,
            _ => self.head == Word::FREE && self.block.generation() >= self.generation,
        }
    }

    /// The entries of its generation, oldest first.
    fn snapshots(self) -> Vec<Word> {
        let entries = (0..self.capacity()).map(|index| self.block.entry(index));
        let mut snapshots: Vec<_> = entries.filter(|it| it.low() == self.generation).collect();
        snapshots.sort_by_key(|entry| (entry.expiry(), entry.total()));
        snapshots
    }

    fn covers(self, entry: &Word) -> bool {
        entry.low() == self.generation
            && entry.expiry() <= self.head.expiry()
            && between(*entry, self.head) <= LARGEST_TOTAL / 2
    }

    fn mend(self) {
        let valid: Vec<_> = (0..self.length()).map(|position| self.get(position)).collect();
        if !valid.iter().all(|it| self.covers(it)) || !valid.is_sorted_by_key(|it| it.expiry()) {
            self.rewrite(self.head, self.snapshots().into_iter().filter(|it| self.covers(it)));
        }
    }

    /// The newest snapshot is the head as it stood at the move: see [`Ring::keep_head`].
    fn undo_move(self) -> Option<()> {
        let mut snapshots = self.snapshots();
        let newest = snapshots.pop()?;
        self.rewrite(newest, snapshots.into_iter());
        Some(())
    }

    fn rewrite(self, newest: Word, snapshots: impl Iterator<Item = Word>) {
        let mut kept: Vec<_> = snapshots.collect();
        // The first entry counts as expired. Totals start from zero, so with none left all count.
        if kept.is_empty() {
            kept.push(Word::new(0, 0, self.generation));
        }
        let kept = &kept[kept.len().saturating_sub(self.capacity() - 1)..];
        for (index, entry) in kept.iter().enumerate() {
            self.block.write_entry(index, *entry, self.head);
        }
        self.block.replace_head(self.head, head(newest.expiry(), newest.total(), 0, kept.len()));
    }
}
