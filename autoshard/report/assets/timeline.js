// Puts the charts on the page: the timeline, and a pipeline's schedule.
(() => {
  const find = (id) => document.getElementById(id);
  zoomable(find("timeline"), find("reset"), stepChart(find("timeline"), find("timeline-legend")), plan.end);
  if (!plan.schedule) return;
  const chart = scheduleChart(find("schedule"), find("schedule-legend"));
  zoomable(find("schedule"), find("schedule-reset"), chart, plan.schedule.step);
})();
