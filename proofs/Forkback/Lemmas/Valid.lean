import Forkback.Model.Repo
import Forkback.Lemmas.Files
import Forkback.Lemmas.History

/-! The invariant of a repo, and that every request keeps it. -/

namespace Forkback.Repo
open History

variable {repo after : Repo} {branch name : String} {id parent : Nat} {target : Option Nat}

structure Valid (repo : Repo) : Prop where
  bounded : ∀ id, repo.has id → id < repo.nextId
  closed : repo.history.Closed
  rooted : ∀ id ∈ repo.roots, repo.has id
  recorded : ∀ id, repo.has id → (repo.history.replay id).files = visible (repo.history.snapshot id)

@[simp] theorem head_setHead :
    (repo.setHead branch target).head name = if name = branch then target else repo.head name := by
  have others : (repo.heads.filter (·.1 ≠ branch)).lookup name =
      if name = branch then none else repo.heads.lookup name := by
    induction repo.heads <;> grind
  cases target <;> grind [setHead, head]

@[simp] theorem head_move :
    (repo.move branch target).head name = if name = branch then target else repo.head name :=
  head_setHead

theorem head_mem_roots (named : repo.head branch = some id) : id ∈ repo.roots := by
  obtain ⟨_, _, split, _⟩ := List.lookup_eq_some_iff.mp named
  simp [roots, split]

theorem Valid.has_head (valid : repo.Valid) (named : repo.head branch = some id) : repo.has id :=
  valid.rooted _ (head_mem_roots named)

theorem Valid.has_reached (valid : repo.Valid) : repo.history.Reaches repo.roots id → repo.has id
  | .root member => valid.rooted _ member
  | .parent _ isParent => (valid.closed _ _ isParent).2

theorem mem_roots : id ∈ repo.roots ↔ (∃ each ∈ repo.heads, each.2 = id) ∨
    ∃ o, (o ∈ repo.done ∨ o ∈ repo.undone ∨ o ∈ repo.superseded) ∧
      (o.other = some id ∨ o.leftAt = some id) := by
  simp only [roots, List.mem_append, List.mem_map, List.mem_flatMap, Option.mem_toList, or_assoc]

theorem valid_start (workspace : Layer) : (start workspace).Valid where
  bounded := by simp [start, has]
  closed id := by by_cases id = 0 <;> simp [start, parents, *]
  rooted := by simp [start, roots, has]
  recorded id stored := by
    obtain rfl : id = 0 := by simpa [start, has] using stored
    rw [replay, trace]
    rfl

theorem Valid.setHead (valid : repo.Valid) (there : ∀ id, target = some id → repo.has id) :
    (repo.setHead branch target).Valid :=
  { valid with
    rooted := fun id member => by
      have := valid.rooted id
      simp only [mem_roots, Repo.setHead, has] at *
      cases target <;> grind }

theorem Valid.move (valid : repo.Valid) (there : ∀ id, target = some id → repo.has id) :
    (repo.move branch target).Valid :=
  { valid with
    rooted := fun id member => by
      have := (valid.setHead (branch := branch) there).rooted id
      have := @valid.has_head _ branch id
      simp only [mem_roots, Repo.move, Repo.setHead, has] at *
      grind }

theorem Valid.within_store (valid : repo.Valid) {event merged} :
    repo.history.Within (repo.store event parent merged).history := by
  intro id
  have := valid.bounded id
  grind [store, has]

theorem Valid.replay_store (valid : repo.Valid) (there : repo.has parent) {event merged} :
    (repo.store event parent merged).history.replay repo.nextId =
      (repo.history.replay parent).fold event := by
  rw [replay_child (valid.bounded _ there) (if_pos rfl),
    replay_within valid.closed valid.within_store there]

theorem has_store {event merged} :
    (repo.store event parent merged).has id ↔ id = repo.nextId ∨ repo.has id := by
  grind [has, store]

theorem Valid.store (valid : repo.Valid) {event merged}
    (there : ∀ id ∈ parent :: merged, repo.has id) : (repo.store event parent merged).Valid where
  bounded id := by have := valid.bounded id; grind [has, Repo.store]
  closed id p := by
    have := valid.bounded p
    have := valid.closed id p
    have := there p
    by_cases id = repo.nextId <;> grind [has, Repo.store, parents]
  rooted id member := has_store.mpr (.inr (valid.rooted id member))
  recorded id stored := by
    by_cases new : id = repo.nextId
    · have there := there parent (by simp)
      rw [new, valid.replay_store there]
      simp [Repo.store, snapshot, visible_push, State.fold, valid.recorded _ there]
    · have old := (has_store.mp stored).resolve_left new
      rw [replay_within valid.closed valid.within_store old, valid.recorded _ old]
      simp [Repo.store, snapshot, new]

theorem Valid.forget (valid : repo.Valid) : repo.forget.Valid :=
  { valid with rooted := fun id member => valid.rooted id (by simp_all [roots, Repo.forget]) }

open Classical in
theorem Valid.history_collect (valid : repo.Valid) (id : Nat) :
    repo.collect.history id =
      if repo.history.Reaches repo.roots id then repo.history id else none := by
  simp only [collect, ancestors, mem_walk_iff valid.closed valid.bounded]

theorem collect_within : repo.collect.history.Within repo.history := by
  grind [Within, collect]

theorem Valid.collect (valid : repo.Valid) : repo.collect.Valid := by
  have kept := valid.history_collect
  have has_before {id} : repo.collect.has id → repo.has id := by grind [has]
  have closed : repo.collect.history.Closed := fun id p isParent => by
    have := valid.closed id p
    have := @Reaches.parent repo.history repo.roots id p
    grind [parents]
  refine ⟨fun id stored => valid.bounded id (has_before stored), closed, ?_, ?_⟩
  · intro id (member : id ∈ repo.roots)
    rw [has, kept, if_pos (.root member)]
    exact valid.rooted id member
  · intro id stored
    rw [← replay_within closed collect_within stored, valid.recorded id (has_before stored)]
    grind [has, snapshot]

/-- All the ways in which a request can change a repo. Proofs go through these cases. -/
inductive Effect (repo : Repo) : Request → Repo → Prop where
  | nothing {request} : Effect repo request repo
  | step {branch : String} {event head} : repo.head branch = some head →
    Effect repo (.step branch event) ((repo.store event head []).setHead branch repo.nextId)
  | merge {branch : String} {source head layer} : repo.head branch = some head → repo.has source →
    Effect repo (.merge source branch)
      ((repo.store (.merged layer) head [source]).move branch repo.nextId)
  | fork {id : Nat} {branch : String} :
    repo.has id → Effect repo (.fork id branch) (repo.move branch id)
  | revert {id : Nat} {branch : String} :
    repo.has id → Effect repo (.revert branch id) (repo.move branch id)
  | discard {branch : String} : Effect repo (.discard branch) (repo.move branch none)
  | undo {last done} : repo.done = last :: done → Effect repo .undo
    { repo.setHead last.branch last.other with done, undone := repo.swapped last :: repo.undone }
  | redo {last undone} : repo.undone = last :: undone → Effect repo .redo
    { repo.setHead last.branch last.other with undone, done := repo.swapped last :: repo.done }
  | collect : Effect repo (.gc false) repo.collect
  | forget : Effect repo (.gc true) repo.forget.collect

theorem effect (repo : Repo) (request : Request) : Effect repo request (repo.perform request) := by
  unfold perform
  cases result : repo.attempt request with
  | none => exact .nothing
  | some after =>
    cases request <;>
      simp only [attempt, merge, Option.map_eq_some_iff, Option.bind_eq_some_iff] at result
    case gc forget => cases forget <;> cases result <;> constructor
    case merge =>
      obtain ⟨head, named, result⟩ := result
      split at result
      · split at result
        · exact Option.some.inj result ▸ .nothing
        · obtain ⟨layer, _, rfl⟩ := Option.map_eq_some_iff.mp result
          exact .merge named ‹_›
      · cases result
    all_goals grind [Effect]

theorem Valid.perform (valid : repo.Valid) (request : Request) : (repo.perform request).Valid := by
  have effect := effect repo request
  generalize repo.perform request = after at *
  cases effect with
  | nothing => exact valid
  | step named => exact (valid.store (by simp [valid.has_head named])).setHead (by simp [has_store])
  | merge named there =>
    exact (valid.store (by simp [valid.has_head named, there])).move (by simp [has_store])
  | fork there | revert there => exact valid.move (by simp [there])
  | discard => exact valid.move (by simp)
  | @undo last _ _ | @redo last _ _ =>
    refine { valid with rooted := fun id member => ?_ }
    have := valid.rooted id
    have := @valid.has_head _ last.branch id
    simp only [mem_roots, Repo.setHead, swapped, has] at *
    grind
  | collect => exact valid.collect
  | forget => exact valid.forget.collect

theorem Valid.run (valid : repo.Valid) (requests : List Request) : (repo.run requests).Valid := by
  induction requests generalizing repo with
  | nil => exact valid
  | cons request _ ih => exact ih (valid.perform request)

theorem Possible.valid (possible : repo.Possible) : repo.Valid := by
  obtain ⟨workspace, requests, rfl⟩ := possible
  exact (valid_start workspace).run requests

theorem Possible.perform (possible : repo.Possible) (request : Request) :
    (repo.perform request).Possible := by
  obtain ⟨workspace, requests, rfl⟩ := possible
  exact ⟨workspace, requests ++ [request], by simp [run]⟩

end Forkback.Repo
