import Forkback.Lemmas.Commands
import Forkback.Lemmas.Requests

/-!
What is proved. To judge these statements, read them and `Model/`. Lean checks all the rest.

`repo.Possible` says only that some list of requests leads to `repo`.
-/

namespace Forkback
open Repo History

variable {repo : Repo} {requests : List Request} {branch : String} {id head : Nat}

/-! ## History -/

/-- Until `gc`, every commit stays as it is. -/
theorem history_only_grows (possible : repo.Possible) (noGc : ∀ each ∈ requests, ¬each.IsGc)
    {commit} (stored : repo.history id = some commit) :
    (repo.run requests).history id = some commit :=
  possible.valid.run_keeps (·.history id = some commit) stored
    fun _ valid request member => valid.within_perform (noGc request member) _ _

/-- Whatever happens, `gc` included, a commit that is still there has its old content and state. -/
theorem commits_never_change (possible : repo.Possible) (before : repo.has id) :
    (repo.run requests).has id →
      (repo.run requests).history id = repo.history id ∧
      (repo.run requests).history.replay id = repo.history.replay id := by
  refine (possible.valid.run_keeps (fun now => id < now.nextId ∧ (now.has id →
    now.history id = repo.history id ∧ now.history.replay id = repo.history.replay id))
    ⟨possible.valid.bounded _ before, by simp⟩ fun now valid request _ ⟨old, same⟩ => ?_).2
  have := perform_old (request := request) old
  have := @valid.replay_perform _ request id
  grind [has]

/-! ## Forks -/

/-- A fork has the messages and files of its origin. -/
theorem fork_equals_origin (there : repo.has id) (free : repo.head branch = none) :
    (repo.perform (.fork id branch)).state branch = repo.history.replay id := by
  simp [perform, attempt, there, free, state]
  rfl

/-- Steps, forks, reverts, merges and discards elsewhere, and `gc`, in any order, change nothing. -/
theorem branches_are_isolated (possible : repo.Possible)
    (elsewhere : ∀ each ∈ requests, each.Spares branch) :
    (repo.run requests).head branch = repo.head branch ∧
    (repo.run requests).state branch = repo.state branch :=
  possible.valid.run_keeps
    (fun now => now.head branch = repo.head branch ∧ now.state branch = repo.state branch)
    ⟨rfl, rfl⟩ fun _ valid request member same =>
      have spares := elsewhere request member
      ⟨(head_of_spares spares).trans same.1, (valid.state_of_spares spares).trans same.2⟩

/-- A fork's messages begin with those of its origin, for as long as it is not moved back. -/
theorem fork_extends_prefix (possible : repo.Possible) (there : repo.has id)
    (free : repo.head branch = none) (forward : ∀ each ∈ requests, each.OnlyAddsTo branch) :
    ∃ state, (repo.run (.fork id branch :: requests)).state branch = some state ∧
      (repo.history.replay id).messages <+: state.messages :=
  (possible.valid.perform _).run_keeps
    (fun now => ∃ state, now.state branch = some state ∧ _ <+: state.messages)
    ⟨_, fork_equals_origin there free, List.prefix_rfl⟩
    fun _ valid request member ⟨_, known, shared⟩ =>
      have ⟨after, known, longer⟩ := valid.messages_of_onlyAdds (forward request member) known
      ⟨after, known, shared.trans longer⟩

/-! ## Revert, undo and replay -/

/-- After any requests, a revert to where a branch once stood gives the state that it had then. -/
theorem revert_restores (possible : repo.Possible) (stood : repo.head branch = some id)
    (kept : (repo.run requests).has id) (named : (repo.run requests).head branch = some head) :
    ((repo.run requests).perform (.revert branch id)).state branch = repo.state branch := by
  have ⟨_, same⟩ := commits_never_change possible (possible.valid.has_head stood) kept
  generalize repo.run requests = now at *
  by_cases head = id <;> simp [perform, attempt, state, *]
  exact same

/-- Undo puts every branch back as it was before a revert that moved one. -/
theorem undo_reverses_revert (named : repo.head branch = some head) (there : repo.has id)
    (moves : head ≠ id) (name : String) :
    (repo.run [.revert branch id, .undo]).head name = repo.head name ∧
    (repo.run [.revert branch id, .undo]).state name = repo.state name := by
  have : repo.perform (.revert branch id) = repo.move branch id := by simp [perform, attempt, *]
  simp only [run, List.foldl, this, state, head_undo_move, true_and]
  rfl

/-- Redo puts every branch back as it was before an undo, with any steps that were set aside. -/
theorem redo_reverses_undo (logged : repo.done ≠ []) (name : String) :
    (repo.run [.undo, .redo]).state name = repo.state name := by
  obtain ⟨last, done, logged⟩ := List.exists_cons_of_ne_nil logged
  simp only [run, List.foldl, perform, attempt, logged, Option.getD_some]
  show (((repo.setHead last.branch last.other).setHead last.branch (repo.head last.branch)).head
    name).map repo.history.replay = _
  grind [head_setHead, state]

/-- Folding the events from the start gives the files that the commit's layers show. -/
theorem replay_gives_recorded_files (possible : repo.Possible) {commit}
    (stored : repo.history id = some commit) :
    (repo.history.replay id).files = visible commit.snapshot := by
  simp [possible.valid.recorded id (by simp [has, stored]), snapshot, stored]

/-- Replaying a step at any later time gives the state that the step made when it ran. -/
theorem replay_gives_recorded_state (possible : repo.Possible) {state event}
    (known : repo.state branch = some state)
    (kept : (repo.run (.step branch event :: requests)).has repo.nextId) :
    (repo.run (.step branch event :: requests)).history.replay repo.nextId = state.fold event := by
  obtain ⟨head, named, rfl⟩ := Option.map_eq_some_iff.mp known
  have stepped : repo.perform (.step branch event) =
      (repo.store event head []).setHead branch repo.nextId := by simp [perform, attempt, named]
  have stored : (repo.perform (.step branch event)).has repo.nextId :=
    stepped ▸ has_store.mpr (.inl rfl)
  refine (commits_never_change (possible.perform _) stored kept).2.trans ?_
  exact stepped ▸ possible.valid.replay_store (possible.valid.has_head named)

/-! ## Layers and merges -/

/-- No file appears, changes or vanishes, whichever of the layers hold deletions. -/
theorem flatten_keeps_visible (count : Nat) (stack : Stack) :
    visible (flatten count stack) = visible stack :=
  visible_flatten count stack

/-- Two branches with disjoint changes merge either way round, to the same files, with both sets. -/
theorem disjoint_merges_commute (possible : repo.Possible) {left right : String} {one other : Nat}
    (isLeft : repo.head left = some one) (isRight : repo.head right = some other) :
    let files id := visible (repo.history.snapshot id)
    let base := files (repo.mergeBase one other)
    Disjoint base (files one) (files other) →
    ∃ intoLeft intoRight merged,
      repo.attempt (.merge other left) = some intoLeft ∧
      repo.attempt (.merge one right) = some intoRight ∧
      (intoLeft.state left).map (·.files) = some merged ∧
      (intoRight.state right).map (·.files) = some merged ∧
      ∀ p, (files other p = base p → merged p = files one p) ∧
        (files one p = base p → merged p = files other p) := by
  intro files base disjoint
  have valid := possible.valid
  have ⟨intoLeft, leftDone, leftFiles⟩ :=
    valid.files_of_merge isLeft (valid.has_head isRight) disjoint
  have ⟨intoRight, rightDone, rightFiles⟩ := valid.files_of_merge isRight (valid.has_head isLeft)
    (mergeBase_comm one other ▸ fun p => (disjoint p).symm)
  rw [mergeBase_comm other, ← combine_comm disjoint] at rightFiles
  exact ⟨intoLeft, intoRight, _, leftDone, rightDone, leftFiles, rightFiles, by grind [combine]⟩

/-- Two disjoint changes of one base can be brought into any third set of files in either order. -/
theorem merge_order_is_irrelevant {base one other : Files} (disjoint : Disjoint base one other)
    (target : Files) :
    combine base (combine base target one) other = combine base (combine base target other) one := by
  funext p
  grind [combine, Disjoint]

/-! ## Hard links -/

/-- Whatever commands run, all names of a file show the same content and attributes. -/
theorem links_stay_together {files : Files} (coherent : Coherent files) (commands : List Command) :
    Coherent (commands.foldl Command.run files) := by
  induction commands generalizing files with
  | nil => exact coherent
  | cons command rest ih => exact ih (coherent.run command)

/-! ## gc -/

/-- `gc` keeps, with its state, each commit that a branch or a logged operation reaches. -/
theorem gc_keeps_reachable (possible : repo.Possible) (forget : Bool)
    (reached : repo.history.Reaches (if forget then repo.forget else repo).roots id) :
    (repo.perform (.gc forget)).has id ∧
    (repo.perform (.gc forget)).history id = repo.history id ∧
    (repo.perform (.gc forget)).history.replay id = repo.history.replay id := by
  have valid := possible.valid
  have ⟨before, same⟩ : repo.has id ∧ (repo.perform (.gc forget)).history id = repo.history id := by
    cases forget
    · exact ⟨valid.has_reached reached, (valid.history_collect id).trans (if_pos reached)⟩
    · exact ⟨valid.forget.has_reached reached,
        (valid.forget.history_collect id).trans (if_pos reached)⟩
  have still : (repo.perform (.gc forget)).has id := by rwa [has, same]
  exact ⟨still, same, valid.replay_perform before still⟩

/-- It keeps nothing else. -/
theorem gc_frees_the_rest (possible : repo.Possible) (forget : Bool)
    (unreached : ¬repo.history.Reaches (if forget then repo.forget else repo).roots id) :
    (repo.perform (.gc forget)).history id = none := by
  cases forget
  · exact (possible.valid.history_collect id).trans (if_neg unreached)
  · exact (possible.valid.forget.history_collect id).trans (if_neg unreached)

end Forkback
